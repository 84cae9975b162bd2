//! What each release's client sent is still answered as it was. `tests/fixtures/record.py` has recorded it.

use std::collections::BTreeMap;

use gpulease::config::tls;
use prost::encoding::decode_varint;
use serde::Deserialize;

use crate::harness::Cluster;
use crate::raw;

#[derive(Deserialize)]
struct Recorded {
    path: String,
    request: String,
    code: i32,
    answers: Vec<String>,
}

/// Each value of a protobuf message, by the numbers of its fields. It goes by no `.proto`, which may be what has changed.
fn fields(mut bytes: &[u8]) -> Option<BTreeMap<String, String>> {
    let (mut all, mut seen) = (BTreeMap::new(), BTreeMap::<u64, usize>::new());
    while !bytes.is_empty() {
        let key = decode_varint(&mut bytes).ok()?;
        let place =
            format!("{}[{}]", key >> 3, *seen.entry(key).and_modify(|count| *count += 1).or_default());
        let length = match key & 7 {
            0 => {
                all.insert(place, decode_varint(&mut bytes).ok()?.to_string());
                continue;
            }
            1 => 8,
            2 => decode_varint(&mut bytes).ok()? as usize,
            _ => return None,
        };
        let value = bytes.split_off(..length)?;
        match fields(value).filter(|_| key & 7 == 2 && value.iter().any(u8::is_ascii_control)) {
            Some(inner) => {
                all.extend(inner.into_iter().map(|(below, value)| (format!("{place}.{below}"), value)))
            }
            None => drop(all.insert(place, value.escape_ascii().to_string())),
        }
    }
    Some(all)
}

/// In format 5, a node without an agent was `up` and had free resources. These are the fields that said so.
/// The defaults of `half_life`, `ageing` and `gather_depth` have changed too.
fn has_changed_since(format: u8, path: &str, place: &str) -> bool {
    let fields: Vec<_> = place.split('.').filter_map(|field| Some(field.split_once('[')?.0)).collect();
    let is_node_state = format == 5
        && path.ends_with("ListNodes")
        && matches!(fields[..], ["1", "6" | "7" | "10"] | ["1", "4", "6"]);
    is_node_state || (path.ends_with("Policy") && matches!(fields[..], [.., "7", "7" | "8" | "11"]))
}

#[tokio::test]
async fn the_calls_of_every_format_get_the_answers_that_they_got() {
    for format in gpulease::model::RELEASED_FORMAT..=gpulease::model::FORMAT {
        let file = format!("{}/tests/fixtures/format-{format}/exchange.json", env!("CARGO_MANIFEST_DIR"));
        let (calls, cluster) = (
            serde_json::from_slice::<Vec<Recorded>>(&std::fs::read(file).unwrap()).unwrap(),
            Cluster::bare(),
        );
        let config = cluster.config();
        let (channel, mut compared) =
            (tls::user_endpoint(&config.endpoints[0], &config.ca).unwrap().connect_lazy(), 0);
        for Recorded { path, request, code, answers } in calls {
            let answer = raw::call(&channel, &path, Some(&config.token), hex::decode(request).unwrap()).await;
            assert_eq!(
                answer.as_ref().map_or_else(|status| status.code() as i32, |_| 0),
                code,
                "{format}: {path}: {answer:?}"
            );
            // These two have tokens in a random order, and the build's own version and place in the log.
            if path.ends_with("ListTokens") || path.ends_with("Status") {
                continue;
            }
            let now = fields(&answer.unwrap_or_default()).unwrap();
            let then: Vec<_> =
                answers.iter().map(|answer| fields(&hex::decode(answer).unwrap()).unwrap()).collect();
            // Text with a space is for people.
            let is_promised = |(place, value): &(&String, &String)| {
                !value.contains(' ')
                    && !has_changed_since(format, &path, place)
                    && then.iter().all(|it| it.get(*place) == Some(value))
            };
            for (place, value) in then[0].iter().filter(is_promised) {
                assert_eq!(now.get(place), Some(value), "field {place} of {path} in format {format}");
                compared += 1;
            }
        }
        assert!(compared > 150, "{compared}");
    }
}
