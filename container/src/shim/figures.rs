//! The request `Stats` and its answer, with the numbers that containerd's protocol buffers give the fields.

use container_protocol::Usage;
use prost::Message;

#[derive(Message)]
struct Request {
    #[prost(string, tag = "2")]
    method: String,
    #[prost(bytes = "vec", tag = "3")]
    payload: Vec<u8>,
}

#[derive(Message)]
struct StatsRequest {
    #[prost(string, tag = "1")]
    id: String,
}

#[derive(Message)]
struct Response {
    /// An empty one means success.
    #[prost(message, required, tag = "1")]
    status: (),
    #[prost(message, required, tag = "2")]
    payload: StatsResponse,
}

#[derive(Message)]
struct StatsResponse {
    #[prost(message, required, tag = "1")]
    stats: Any,
}

#[derive(Message)]
struct Any {
    #[prost(string, tag = "1")]
    type_url: String,
    #[prost(message, required, tag = "2")]
    value: Metrics,
}

#[derive(Message)]
struct Metrics {
    #[prost(message, required, tag = "1")]
    pids: Pids,
    #[prost(message, required, tag = "2")]
    cpu: Cpu,
    #[prost(message, required, tag = "4")]
    memory: Memory,
}

#[derive(Message)]
struct Pids {
    #[prost(uint64, tag = "1")]
    current: u64,
    #[prost(uint64, tag = "2")]
    limit: u64,
}

#[derive(Message)]
struct Cpu {
    #[prost(uint64, tag = "1")]
    usage_usec: u64,
    #[prost(uint64, tag = "2")]
    user_usec: u64,
    #[prost(uint64, tag = "3")]
    system_usec: u64,
}

#[derive(Message)]
struct Memory {
    #[prost(uint64, tag = "1")]
    anon: u64,
    #[prost(uint64, tag = "2")]
    file: u64,
    #[prost(uint64, tag = "13")]
    inactive_file: u64,
    #[prost(uint64, tag = "32")]
    usage: u64,
    #[prost(uint64, tag = "33")]
    usage_limit: u64,
}

/// The container's id, if this is such a request.
pub(super) fn asked_for(body: &[u8]) -> Option<String> {
    let request = Request::decode(body).ok();
    let request = request.filter(|it| it.method == "Stats")?;
    Some(StatsRequest::decode(&*request.payload).ok()?.id)
}

pub(super) fn answer(usage: &Usage) -> Vec<u8> {
    let value = Metrics {
        pids: Pids {
            current: usage.pids_current,
            limit: usage.pids_max,
        },
        cpu: Cpu {
            usage_usec: usage.usage_usec,
            user_usec: usage.user_usec,
            system_usec: usage.system_usec,
        },
        memory: Memory {
            anon: usage.anon,
            file: usage.file,
            inactive_file: usage.inactive_file,
            usage: usage.memory_current,
            usage_limit: usage.memory_max,
        },
    };
    let type_url = "io.containerd.cgroups.v2.Metrics".into();
    let stats = Any { type_url, value };
    let (status, payload) = ((), StatsResponse { stats });
    Response { status, payload }.encode_to_vec()
}
