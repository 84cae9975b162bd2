//! Closed by default: tokens, roles, TLS and peers.

use gpulease::api::broker_client::BrokerClient;
use gpulease::config::{CoordinatorConfig, tls};
use gpulease::raft::pb::DescribeRequest;
use gpulease::raft::pb::peer_client::PeerClient;
use serde_json::json;
use tonic::Code;
use tonic::transport::Endpoint;

use crate::harness::Cluster;

#[test]
fn a_user_keeps_to_their_own_leases_and_their_cap() {
    let cluster = Cluster::single("2xT4");
    let ada = cluster.json("token create --user ada --write-config ada.toml");
    cluster.json("token create --user bob --write-config bob.toml");
    cluster.run("token create --user eve --write-config ada.toml").exits(2).says("exists");
    assert_eq!(cluster.json("acquire --ttl 10m --priority 100 --config ada.toml")["user"], "ada");

    cluster.run("renew 1 --config bob.toml").exits(1).says("belongs to ada");
    cluster.run("release 1 --force --config bob.toml").exits(1).says("belongs to ada");
    cluster.run("acquire --priority 101 --config bob.toml").exits(1).says("above bob's cap of 100");
    cluster.write("policy.toml", "max_priority = 1000");
    cluster.write("nodes.csv", "name,gpus,model\nx,1,T4\n");
    let revoke = format!("token revoke {}", ada["id"].as_str().unwrap());
    for words in [
        "policy apply policy.toml",
        "node import nodes.csv",
        "token list",
        "token create --user bob",
        &revoke,
    ] {
        cluster.run(&format!("{words} --config bob.toml")).exits(1).says("needs an admin");
    }
    cluster.run("check 1 --token 1 --config bob.toml").exits(0);

    cluster.run(&revoke).exits(0);
    for words in ["renew 1", "ls", "events", "status"] {
        cluster.run(&format!("{words} --config ada.toml")).exits(1).says("revoked");
    }
    let listed = cluster.json("token list");
    assert_eq!(listed.as_array().unwrap().iter().filter(|it| it["revoked"] == true).count(), 1);

    // Ada may still be using it, so an admin's release is a notice.
    assert_eq!(cluster.json("release 1")["status"], "stopping");
    assert_eq!(cluster.json("release 1 --force")["status"], "ended");
}

#[test]
fn an_unknown_token_gets_nothing_and_secrets_are_not_stored() {
    let cluster = Cluster::new("--simulate 1xT4");
    let mut config = cluster.config();
    let secrets =
        [config.token.clone(), cluster.json("token create --user ada")["token"].as_str().unwrap().into()];
    config.token = "gpl_wrong".into();
    config.save(cluster.file("wrong.toml")).unwrap();
    for words in ["acquire", "ls", "gpus", "events", "status", "policy show", "check 1 --token 1", "show 1"] {
        let ran = cluster.run(&format!("{words} --json --config wrong.toml --timeout 60s")).exits(1);
        assert_eq!(ran.json()["error"]["kind"], "unauthenticated", "{words}");
    }
    assert_eq!(cluster.json("ls --all"), json!([]));
    let home = cluster.dir().join(format!("coordinator-{}", cluster.leader()));
    let stored =
        crate::harness::eventually("it has a journal", || std::fs::read(home.join("data/journal")).ok());
    let is_stored = |text: &str| stored.windows(text.len()).any(|window| window == text.as_bytes());
    assert!(is_stored("sim-1") && !secrets.iter().any(|secret| is_stored(secret)));
}

#[tokio::test]
async fn only_tls_is_spoken_and_only_coordinators_are_peers() {
    let cluster = Cluster::single("1xT4");
    let (config, stranger) = (cluster.config(), tls::Authority::generate("another").unwrap());
    let (address, ca) = (&config.endpoints[0], &config.ca);
    let status = async |endpoint: Endpoint| {
        BrokerClient::new(endpoint.connect_lazy())
            .status(gpulease::api::StatusRequest::default())
            .await
            .unwrap_err()
    };
    assert_eq!(status(tls::user_endpoint(address, ca).unwrap()).await.code(), Code::Unauthenticated);
    // Neither of these gets as far as being asked for a token.
    assert_ne!(
        status(Endpoint::from_shared(format!("http://{address}")).unwrap()).await.code(),
        Code::Unauthenticated
    );
    assert_ne!(
        status(tls::user_endpoint(address, &stranger.own.cert).unwrap()).await.code(),
        Code::Unauthenticated
    );

    let describe = async |endpoint: Endpoint| {
        PeerClient::new(endpoint.connect_lazy()).describe(DescribeRequest {}).await
    };
    let (_, own) = CoordinatorConfig::load_certs(&cluster.dir().join("coordinator-1")).unwrap();
    assert!(describe(tls::peer_endpoint(address, ca, &own, &tls::member_name(1)).unwrap()).await.is_ok());
    assert!(
        describe(tls::peer_endpoint(address, ca, &own, &tls::member_name(2)).unwrap()).await.is_err(),
        "it is not coordinator 2"
    );
    assert!(
        describe(
            tls::peer_endpoint(address, ca, &stranger.coordinator(1).unwrap(), &tls::member_name(1)).unwrap()
        )
        .await
        .is_err()
    );
    assert_eq!(
        describe(tls::user_endpoint(address, ca).unwrap()).await.unwrap_err().code(),
        Code::Unauthenticated
    );
}
