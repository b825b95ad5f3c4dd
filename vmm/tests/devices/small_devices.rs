use slipway_vmm::virtio::{Balloon, Entropy, Net};

use crate::driver::{Driver, EVENT_IDX};

#[test]
fn entropy_differs_each_time() {
    let mut driver = Driver::start(Entropy, EVENT_IDX);
    let [first, second] = [(); 2].map(|()| {
        let space = driver.space(32);
        driver.submit(0, &[space]);
        assert_eq!(driver.wait(0).1, 32);
        driver.read(space)
    });
    assert_ne!(first, second);
}

/// Returns once the device has used one request and is done with it.
fn serve_one(driver: &mut Driver) {
    let space = driver.space(8);
    driver.submit(0, &[space]);
    while driver.poll(0).is_none() {
        std::thread::yield_now();
    }
    driver.pci.save();
    driver.pci.resume();
}

#[test]
fn an_interrupt_comes_only_when_it_is_wanted_and_unmasked() {
    let mut driver = Driver::start(Entropy, EVENT_IDX);
    driver.want_interrupt(0, 1);
    serve_one(&mut driver);
    assert!(!driver.take_interrupt(0));

    driver.mask(0, true);
    serve_one(&mut driver);
    assert!(!driver.take_interrupt(0));
    driver.mask(0, false);
    assert!(driver.take_interrupt(0));
}

#[test]
fn a_feature_that_was_not_offered_is_refused() {
    let mut driver = Driver::start(Entropy, 0);
    for (register, value) in [(0x14, 0), (0x08, 1), (0x0c, 0b101), (0x14, 0x0b)] {
        driver.set(register, value, 4);
    }
    assert_eq!(driver.get(0x14, 1), 0x03);
}

#[test]
fn reported_pages_are_released_and_their_neighbours_kept() {
    let mut driver = Driver::start(Balloon, 1 << 5);
    let pages = driver.bytes(&[1; 3 * 4096]);
    driver.submit(2, &[(pages.0 + 100, 2 * 4096, true)]);
    driver.wait(2);
    assert_eq!(driver.read(pages), [[1; 4096], [0; 4096], [1; 4096]].as_flattened());
}

/// Returns the length of the answer, with its header.
fn ask_for_the_gateway(driver: &mut Driver) -> usize {
    let mac = slipway_net::GUEST_MAC;
    let ours = slipway_net::GUEST.octets();
    let gateway = slipway_net::GATEWAY.octets();
    let arp = [
        &[0; 12][..],
        &[0xff; 6],
        &mac,
        &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1],
        &mac,
        &ours,
        &[0; 6],
        &gateway,
    ]
    .concat();
    let request = driver.bytes(&arp);
    driver.submit(1, &[request]);
    driver.wait(1);
    arp.len()
}

fn check_is_from_the_gateway(reply: &[u8]) {
    let (mac, gateway) = (slipway_net::GUEST_MAC, slipway_net::GATEWAY.octets());
    assert_eq!((&reply[..6], reply[21], &reply[28..32]), (&mac[..], 2, &gateway[..]));
}

#[test]
fn a_frame_waits_for_a_receive_buffer() {
    let mut driver = Driver::start(Net::new(Default::default()).unwrap(), EVENT_IDX);
    let length = ask_for_the_gateway(&mut driver);
    let space = driver.space(2048);
    driver.submit(0, &[space]);
    assert_eq!(driver.wait(0).1 as usize, length);
    check_is_from_the_gateway(&driver.read(space)[12..]);
}

#[test]
fn a_frame_waits_for_enough_buffers_and_fills_them_in_turn() {
    const MERGES_BUFFERS: u64 = 1 << 15;
    let mut driver =
        Driver::start(Net::new(Default::default()).unwrap(), EVENT_IDX | MERGES_BUFFERS);
    let length = ask_for_the_gateway(&mut driver);
    let spaces = [(); 4].map(|()| driver.space(20));
    spaces.iter().for_each(|space| driver.submit(0, &[*space]));
    assert_eq!([(); 3].map(|()| driver.wait(0).1 as usize), [20, 20, length - 40]);
    let reply = spaces.map(|space| driver.read(space)).concat();
    assert!(reply[10..12] == [3, 0] && driver.poll(0).is_none());
    check_is_from_the_gateway(&reply[12..]);
}
