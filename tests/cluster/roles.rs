//! Every call and route, against every role and no token.

use std::collections::BTreeMap;

use gpulease::config::tls;
use tonic::Code;

use crate::harness::{Cluster, eventually};
use crate::raw;

/// In the table, a role is its first letter; `g` is an agent, `x` a token that is not known, and `-` none.
const ROLES: [(char, &str); 7] = [
    ('v', "viewer"),
    ('u', "user"),
    ('q', "queue-admin"),
    ('o', "operator"),
    ('a', "admin"),
    ('g', "agent"),
    ('l', "login"),
];

/// Who gets past the door, and then the calls.
const TABLE: &str = "
    vuqoaglx-  /livez /readyz /api/openapi.json / /icon.svg /style.css /app.js
    vuqoa      Broker/GetOverview Broker/GetTrend Broker/CreateSignInCode Broker/SignOut Broker/FindLocalNodes
    vuqoa      Broker/SumUsage
    vuqoa      Broker/ExplainFleet Broker/SearchJobs
    vuqoagl    Broker/Status Broker/WhoAmI
    vuqoa      Broker/Check Broker/GetLease Broker/ListLeases Broker/ListNodes Broker/Watch Broker/GetPolicy
    vuqoa      Broker/Explain Broker/ListQueues Broker/ListUsage Broker/ListHistory /metrics /metrics/gpus
    uqoa       Broker/Acquire Broker/AcquireMany Broker/Renew Broker/Release Broker/SubmitJob Broker/Cancel
    uqoa       Broker/Bundle Broker/Pause Broker/Resume Broker/Relay Broker/ForbidRestart
    uqoa       Broker/OpenStream Broker/StreamBundles
    uqoa       Broker/UpdateJob Broker/Requeue
    oa         Broker/RemoveNode Broker/SetGpuOffline Broker/DrainNode Broker/ClearVerdict Cluster/TransferLeader
    a          Broker/ImportNodes Broker/SetPolicy Broker/PreviewPolicy Broker/CreateToken Broker/ListTokens
    a          Broker/RevokeToken Broker/ListAudit Cluster/Invite Cluster/RemoveCoordinator Cluster/Backup
    a          Cluster/Recover Broker/DisableUser Broker/EnableUser
    a          Cluster/ListInvitations Cluster/RevokeInvitation Cluster/RotateCa
    vuqoa      Cluster/GetCa
    vuqoaglx-  Cluster/FindLeader
    al         Broker/Login
    ag         Agents/Report Agents/Poll Agents/Deliver Agents/Measure
    ag         Agents/KeepOutput Agents/FetchSnapshot
    uqoa       Broker/UploadSnapshot
    .          PeerData/StoreOutput PeerData/ReadOutput PeerData/CopyCode PeerData/ReadCode PeerData/ListCode
    .          Broker/SignIn Cluster/Join Peer/Append Peer/RequestVote Peer/PreVote Peer/InstallSnapshot Peer/TransferLeader
    .          Peer/Describe Peer/Confirm Peer/GetPosition Peer/CopyHistory Peer/GetDigests Peer/CheckLeader
    .          PeerKeys/DescribeKeys PeerKeys/OfferCaKey
";

/// The short name and the path of each call in the `.proto` files under `dir`.
fn calls_in(dir: &str) -> Vec<(String, String)> {
    let (mut calls, mut package, mut service) = (Vec::new(), String::new(), String::new());
    for file in std::fs::read_dir(format!("{}/proto/{dir}", env!("CARGO_MANIFEST_DIR"))).unwrap() {
        for line in std::fs::read_to_string(file.unwrap().path()).unwrap().lines() {
            match line.trim().split([' ', '(', ';']).collect::<Vec<_>>()[..] {
                ["package", name, ..] => package = name.into(),
                ["service", name, ..] => service = name.into(),
                ["rpc", name, ..] => {
                    calls.push((format!("{service}/{name}"), format!("/{package}.{service}/{name}")))
                }
                _ => {}
            }
        }
    }
    calls
}

#[tokio::test]
async fn each_call_and_route_is_open_to_just_the_roles_in_the_table() {
    let cluster = Cluster::new("--no-agent");
    let config = cluster.config();
    let token = |role| {
        cluster.json(&format!("token create --user {role} --role {role}"))["token"].as_str().map(String::from)
    };
    let tokens: Vec<_> = ROLES
        .map(|(letter, role)| (letter, token(role)))
        .into_iter()
        .chain([('x', Some("gpl_x".into())), ('-', None)])
        .collect();
    let mut expected = BTreeMap::new();
    for (allowed, names) in TABLE.lines().filter_map(|line| line.trim().split_once(' ')) {
        let allowed =
            tokens.iter().map(|it| it.0).filter(|letter| allowed.contains(*letter)).collect::<String>();
        expected.extend(names.split_whitespace().map(|name| (name.to_string(), allowed.clone())));
    }
    cluster.await_agreement();

    // So both at the leader, and through a follower.
    for (at, address) in config.endpoints.iter().enumerate() {
        let (channel, mut found) =
            (tls::user_endpoint(address, &config.ca).unwrap().connect_lazy(), BTreeMap::new());
        for (name, path) in [calls_in("gpulease/v1"), calls_in("gpulease/peer/v1")].concat() {
            let (short, allowed): (_, &mut String) = (name.clone(), found.entry(name).or_default());
            for (letter, token) in &tokens {
                let code = loop {
                    match raw::call(&channel, &path, token.as_deref(), Vec::new()).await {
                        // Only a leader calls a token unknown.
                        Err(status) if status.message().contains("does not know the token") => {
                            break Code::Unauthenticated;
                        }
                        Err(status) if status.code() == Code::Unavailable => _ = cluster.leader(),
                        answer => break answer.map_or_else(|status| status.code(), |_| Code::Ok),
                    }
                };
                if let Some(("Broker" | "Cluster", method)) = short.split_once('/').filter(|_| at == 0) {
                    let line = format!("POST /api/v1/{method}");
                    let is_let_in = eventually("there is a leader", || {
                        match raw::send(&config, at, &line, token.as_deref(), "") {
                            (503, text) => text.contains("does not know the token").then_some(false),
                            (status, _) => Some(![401, 403].contains(&status)),
                        }
                    });
                    assert_eq!(
                        is_let_in,
                        !matches!(code, Code::Unauthenticated | Code::PermissionDenied),
                        "{line} as {letter}"
                    );
                }
                assert_ne!(code, Code::Unimplemented, "{path} has no rule in the server");
                allowed.extend(
                    (!matches!(code, Code::Unauthenticated | Code::PermissionDenied)).then_some(letter),
                );
            }
        }
        // The other scripts are served as that one is.
        for path in gpulease::server::http_paths().filter(|path| *path == "/app.js" || !path.ends_with(".js"))
        {
            let passes = |token: &Option<String>| {
                ![401, 403].contains(&raw::get(&config, at, path, token.as_deref()).0)
            };
            found.insert(
                path.into(),
                tokens.iter().filter(|(_, token)| passes(token)).map(|it| it.0).collect(),
            );
        }
        assert_eq!(found, expected);
    }
}
