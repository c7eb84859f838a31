use std::collections::BTreeSet;
use std::time::Duration;

use virtio_devices::{Bucket, Device, RateLimiter};

use crate::driver::{Driver, PAYLOAD, eventually};

#[test]
fn buffers_are_filled_with_fresh_bytes_outside_clear() {
    let mut driver = Driver::new(Device::entropy(RateLimiter::default()));
    let mut words = BTreeSet::new();
    for (len, filled) in [(64, 64), (64, 64), (8000, 8000), (1 << 20, 64 << 10)] {
        driver.offer(0, &[], &[(PAYLOAD, 9), (PAYLOAD + 9, len - 9)]);
        assert_eq!(driver.wait(0), Some(filled));
        let random = driver.read(PAYLOAD, filled);
        assert!(random.chunks(8).all(|word| words.insert(word.to_vec())));
        assert_eq!(driver.read(PAYLOAD + filled, 8), [0; 8]);
    }
    assert_eq!(driver.counter("entropy_bytes"), 8 * words.len() as u64);
    driver.assert_no_payload_entered_clear();
}

#[test]
fn a_limit_holds_requests_back_until_it_is_lifted() {
    let limiter = RateLimiter::default();
    limiter.set_bandwidth(Bucket {
        size: 64,
        one_time_burst: 0,
        refill_time: Duration::from_secs(100_000),
    });
    let mut driver = Driver::new(Device::entropy(limiter.clone()));
    driver.offer(0, &[], &[(PAYLOAD, 64)]);
    assert_eq!(driver.wait(0), Some(64));
    driver.offer(0, &[], &[(PAYLOAD, 64)]);
    eventually(|| (driver.counter("entropy_rate_limiter_throttled") > 0).then_some(()));
    driver.settle();
    assert_eq!(driver.counter("entropy_bytes"), 64);
    limiter.set_bandwidth(Bucket::default());
    assert_eq!(driver.wait(0), Some(64));
}
