use super::{Finding, Host, miss};

const MODULES: [&str; 8] = [
    "br_netfilter",
    "ip_tables",
    "ip6_tables",
    "iptable_nat",
    "ip6table_nat",
    "nf_tables",
    "overlay",
    "tun",
];

pub fn glibc_resolver(host: &Host) -> Finding {
    let has = |directory: &str, prefix: &str| {
        host.names_in(directory).iter().any(|name| name.starts_with(prefix))
    };
    if has("/lib", "ld-musl-") && !host.has("/etc/ld.so.cache") {
        return miss(
            "the C library is musl",
            "it asks all name servers at once and searches domains differently, so names fail in \
             nodes",
            "list one name server only in /etc/resolv.conf, or use a glibc host",
        );
    }
    Ok("names are resolved by glibc".into())
}

pub fn name_server(host: &Host) -> Finding {
    let text = host.read("/etc/resolv.conf");
    match text.lines().find_map(|line| line.trim().strip_prefix("nameserver")) {
        Some(server) => Ok(format!("the name server is {}", server.trim())),
        None => miss(
            "/etc/resolv.conf lists no name server",
            "images cannot be pulled, and pods cannot resolve external names",
            "add a `nameserver` line to /etc/resolv.conf",
        ),
    }
}

/// Searches kind's executable for the faulty line, which is more reliable than checking its
/// version.
pub fn load_balancer(host: &Host) -> Finding {
    let has_podman =
        ["podman", "podman-remote"].iter().any(|name| host.find_program(name).is_some());
    match host.find_program("kind").filter(|_| has_podman) {
        Some(kind) if host.read(&kind).contains("nameserver dns 127.0.0.11:53") => miss(
            format!("{} gives its load balancer Docker's resolver", kind.display()),
            "on Podman, a cluster with several control planes never answers",
            "upgrade kind to 0.33 or later",
        ),
        Some(_) => Ok("kind's load balancer uses Podman's resolver".into()),
        None => Ok("kind and Podman are not both installed".into()),
    }
}

pub fn kernel_modules(host: &Host) -> Finding {
    const BREAKS: &str = "rootless nodes cannot load modules, so their networks never come up";
    let tree = format!("/lib/modules/{}", host.kernel_release());
    if !host.has(format!("{tree}/modules.dep")) {
        return miss(
            format!("{tree} is missing"),
            BREAKS,
            "install the running kernel's modules, or mount them there",
        );
    }
    let built_in = host.read(format!("{tree}/modules.builtin"));
    let is_present = |name: &&str| {
        host.has(format!("/sys/module/{name}")) || built_in.contains(&format!("/{name}.ko"))
    };
    let missing: Vec<&str> = MODULES.into_iter().filter(|name| !is_present(name)).collect();
    if missing.is_empty() {
        return Ok("netfilter, br_netfilter, overlay and tun are loaded".into());
    }
    let fix = format!(
        "run `modprobe -a {}`, and list them in /etc/modules-load.d/kind.conf",
        missing.join(" ")
    );
    miss(format!("not loaded: {}", missing.join(", ")), BREAKS, fix)
}
