use std::time::Duration;

use slipway_tests::Run;

use super::ledger::Ledger;
use super::world::World;

pub fn a_full_disk_pauses_the_guest(world: &World) {
    let mut ledger = Ledger::new(world.home.socket("agent.sock"));
    // The second time, the disk has layers.
    for script in ["slipway up", "slipway snapshot save|slipway snapshot restore"] {
        for line in script.split('|') {
            world.command(line).text();
        }
        ledger.keep_writing();
        world.disk.leave_only(0);
        world
            .home
            .eventually("the guest stops writing", || !ledger.gets_further(Duration::from_secs(3)));
        let status = world.command("slipway status").text();
        assert!(
            status.contains("the guest's writes wait") && status.contains("The disk is full"),
            "{status}"
        );
        world.disk.make_room();
        assert!(ledger.gets_further(Duration::from_secs(300)), "the guest does not go on");
        ledger.check();
        assert!(world.command("slipway status --json").json()["error"].is_null());
    }
}
