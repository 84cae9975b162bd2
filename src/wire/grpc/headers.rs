//! The headers that are gpulease's own. A message in a stream of bundles carries them as a field.

use std::collections::BTreeMap;

use tonic::codegen::http::{HeaderMap, HeaderName};

/// The leader's address, on a response that a follower passed on.
pub const LEADER_HEADER: &str = "gpulease-leader";
/// The addresses of those that vote, joined by commas, once they are no longer the first ones.
pub const MEMBERS_HEADER: &str = "gpulease-members";
/// When the latest restore was made that the sender knows of, in Unix milliseconds.
pub const GENERATION_HEADER: &str = "gpulease-generation";
/// The latest batch that the sender knows the cluster to have applied, signed by the cluster.
pub const RECEIPT_HEADER: &str = "gpulease-receipt";
/// The revision of the CAs that the caller trusts, and has saved.
pub const CA_REVISION_HEADER: &str = "gpulease-ca-revision";
/// The text of `ca.pem` in base64, on the answer to a caller whose revision is an earlier one.
pub const CA_HEADER: &str = "gpulease-ca";

/// Those that can change from one message to the next.
static IN_MESSAGES: [HeaderName; 5] = [
    HeaderName::from_static(MEMBERS_HEADER),
    HeaderName::from_static(GENERATION_HEADER),
    HeaderName::from_static(RECEIPT_HEADER),
    HeaderName::from_static(CA_REVISION_HEADER),
    HeaderName::from_static(CA_HEADER),
];

pub fn headers_to(headers: &HeaderMap) -> BTreeMap<String, String> {
    let own = headers.iter().filter(|(name, _)| IN_MESSAGES.contains(name));
    own.filter_map(|(name, value)| Some((name.as_str().into(), value.to_str().ok()?.into()))).collect()
}

pub fn headers_from(field: BTreeMap<String, String>) -> HeaderMap {
    let header = |(name, value): (String, String)| {
        Some((IN_MESSAGES.iter().find(|own| own.as_str() == name)?.clone(), value.try_into().ok()?))
    };
    field.into_iter().filter_map(header).collect()
}
