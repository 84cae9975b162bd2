//! `dashboard`: the link to it.

use std::time::Duration;

use serde_json::json;

use crate::cli::args::Global;
use crate::cli::failure::Outcome;
use crate::cli::output;
use crate::client::{self, Client};
use crate::config::origin_of;
use crate::model::{RefusalKind, limits};

/// A new cluster can make codes once its format has risen, a moment after its members are up.
const FORMAT_POLL: Duration = Duration::from_millis(50);
const FORMAT_POLLS: usize = 200;

pub struct Link {
    /// The code is after the `#`, which a browser sends to nobody.
    pub url: String,
    /// What opening it does, to follow "The link".
    pub terms: String,
}

pub async fn link(client: &Client, address: &str) -> client::Result<Link> {
    link_to(client, &origin_of(address)).await
}

async fn link_to(client: &Client, origin: &str) -> client::Result<Link> {
    let page = format!("{origin}/");
    for _ in 0..FORMAT_POLLS {
        let status = client.status().await?;
        match client.sign_in_code().await {
            Ok(code) => {
                let terms = format!("signs in once, within {}", limits::SIGN_IN_CODE_LIFE);
                return Ok(Link { url: format!("{page}#code={code}"), terms });
            }
            Err(error) if error.refusal() != Some(RefusalKind::Conflict) => {
                return Err(error);
            }
            Err(_) if status.coordinators.iter().any(|it| it.format <= Some(status.format)) => break,
            Err(_) => tokio::time::sleep(FORMAT_POLL).await,
        }
    }
    Ok(Link {
        url: page,
        terms: "asks for your token until every coordinator is up and the upgrade is complete".into(),
    })
}

pub async fn run(global: &Global) -> Outcome {
    let config = global.client_config()?;
    let client = global.connect(&config)?;
    let status = client.status().await?;
    let is_up =
        |address: &&String| status.coordinators.iter().any(|it| it.address == **address && it.term.is_some());
    let members = status.coordinators.iter().map(|it| &it.address);
    let address = config.endpoints.iter().chain(members).find(is_up).unwrap_or(&config.endpoints[0]);
    // A coordinator with the admin's own certificate comes first, since browsers trust it already.
    let mut up = status.coordinators.iter().filter(|coordinator| coordinator.term.is_some());
    let trusted = up.find_map(|coordinator| coordinator.dashboard_origin.clone());
    let Link { url, terms } = link_to(&client, trusted.as_ref().unwrap_or(&origin_of(address))).await?;
    output::note(format!("The link {terms}. To share a page, copy its address from the browser."));
    if url.starts_with("https") && trusted.is_none() {
        output::note(
            "The browser must trust a coordinator's browser-ca.pem, or reach a coordinator through `ssh -L`.",
        );
    }
    global.print(json!({"url": url}), || output::line(&url))
}
