//! The few calls of etcd's v3 API that the comparison needs, with only the fields that it uses.

use prost::Message;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::Channel;

use crate::Result;

#[derive(Message)]
pub struct Header {
    #[prost(uint64, tag = 2)]
    pub member: u64,
    #[prost(int64, tag = 3)]
    pub revision: i64,
    #[prost(uint64, tag = 4)]
    pub term: u64,
}

/// Each of these responses has a header and one number: the lease, the leader, or 1 for success.
#[derive(Message)]
struct Answer {
    #[prost(message, required, tag = 1)]
    header: Header,
    #[prost(int64, tag = 2)]
    value: i64,
}

#[derive(Message)]
struct Number {
    #[prost(int64, tag = 1)]
    value: i64,
}

#[derive(Message)]
pub struct Status {
    #[prost(message, required, tag = 1)]
    pub header: Header,
    #[prost(uint64, tag = 4)]
    pub leader: u64,
    #[prost(uint64, tag = 5)]
    pub index: u64,
}

#[derive(Message)]
struct Compare {
    #[prost(int32, tag = 2)]
    target: i32,
    #[prost(string, tag = 3)]
    key: String,
    #[prost(int64, optional, tag = 6)]
    mod_revision: Option<i64>,
}

#[derive(Message)]
struct Put {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(string, tag = 2)]
    value: String,
    #[prost(int64, tag = 3)]
    lease: i64,
}

#[derive(Message)]
struct Operation {
    #[prost(message, required, tag = 2)]
    put: Put,
}

#[derive(Message)]
struct Transaction {
    #[prost(message, required, tag = 1)]
    compare: Compare,
    #[prost(message, required, tag = 2)]
    success: Operation,
}

#[derive(Clone)]
pub struct Connection(pub Channel);

impl Connection {
    async fn call<T: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: impl Message + 'static,
    ) -> Result<T> {
        let (mut grpc, codec) =
            (tonic::client::Grpc::new(self.0.clone()), tonic_prost::ProstCodec::default());
        grpc.ready().await?;
        Ok(grpc
            .unary(tonic::Request::new(request), PathAndQuery::from_static(path), codec)
            .await?
            .into_inner())
    }

    pub async fn status(&self) -> Result<Status> {
        self.call("/etcdserverpb.Maintenance/Status", ()).await
    }

    pub async fn grant(&self, ttl_seconds: i64) -> Result<i64> {
        Ok(self.call::<Answer>("/etcdserverpb.Lease/LeaseGrant", Number { value: ttl_seconds }).await?.value)
    }

    pub async fn revoke(&self, lease: i64) -> Result<()> {
        self.call::<Answer>("/etcdserverpb.Lease/LeaseRevoke", Number { value: lease }).await.map(drop)
    }

    /// Writes `key`, which must be at `revision` (0 if absent), and returns its new revision.
    pub async fn swap(&self, key: String, revision: i64, lease: i64) -> Result<i64> {
        const MOD_REVISION: i32 = 2;
        let compare = Compare { target: MOD_REVISION, key: key.clone(), mod_revision: Some(revision) };
        let success = Operation { put: Put { key, value: "bench".into(), lease } };
        match self.call("/etcdserverpb.KV/Txn", Transaction { compare, success }).await? {
            Answer { header, value: 1 } => Ok(header.revision),
            _ => Err("etcd refused a compare-and-swap".into()),
        }
    }
}
