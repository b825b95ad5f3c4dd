//! What a user can learn of a failure, and pass on.

use std::fs;
use std::io::Write;

use slipway_tests::Run;

use super::world::World;

pub fn the_trace_names_steps_and_the_supervisor_keeps_a_log(world: &World) {
    let said = |line: &str| world.command("sh -ec").arg(format!("{line} 2>&1")).text();
    assert!(said("slipway -v up").contains("step: Starting the machine"));
    assert!(!said("slipway status").contains("DEBUG"));
    assert!(said("SLIPWAY_LOG=slipway::agent=trace slipway status").contains("asks the agent"));
    said("slipway down");
    let log = said("slipway logs --supervisor");
    assert!(log.contains("the machine is to stop"), "{log}");
}

pub fn a_bug_report_holds_no_key_or_token(world: &World) {
    let mut settings: serde_json::Value =
        serde_json::from_slice(&fs::read(world.home.path("slipway.yaml")).unwrap()).unwrap();
    settings["env"] = serde_json::json!({ "API_TOKEN": "token-of-the-user" });
    world.home.configure("", settings);
    world.command("slipway up").text();
    world.command("slipway down").text();
    let mut console = fs::File::options().append(true).open(world.home.machine_file("console.log"));
    writeln!(console.as_mut().unwrap(), "sent token-of-the-user by http://me:password@proxy/path")
        .unwrap();
    world.command("slipway doctor --bundle").text();

    let names = world.command("tar -tf slipway-report.tar").text();
    let names: Vec<&str> =
        names.lines().filter_map(|name| name.strip_prefix("slipway-report/")).collect();
    assert_eq!(names, ["console.log", "supervisor.log", "supervisor-errors.log", "report.json"]);
    let contents = world.command("tar -xOf slipway-report.tar").text();
    assert!(contents.contains("sent (removed) by http://(removed)@proxy/path"), "{contents}");
    for secret in ["token-of-the-user", "password@", "PRIVATE KEY", "client-key-data"] {
        assert!(!contents.contains(secret), "{secret}");
    }
}
