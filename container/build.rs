//! Builds the guest's agent for the library to carry.

#[path = "../scripts/carry.rs"]
mod carry;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let sources = ["container/agent", "container/protocol"];
    carry::static_program("container-agent", &sources)
}
