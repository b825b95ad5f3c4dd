//! The arguments with which a node is run.

use std::net::SocketAddr;

use slipway_guest::boot::{CERTIFICATES_PATH, LISTEN_LABEL, loopback_for};

/// Pods inherit the limits of the node's containerd. Stored nodes depend on the source's path.
const LIMITS: &str = "--volume=/etc/slipway/node-limits.conf:\
    /etc/systemd/system/containerd.service.d/slipway-limits.conf:ro";

pub struct Node {
    pub arguments: Vec<String>,
    pub is_balancer: bool,
}

/// A port on an address that only the host has is published on the guest's loopback instead. A
/// label tells the supervisor the original address.
fn published_on_the_loopback(word: &str) -> Option<[String; 2]> {
    let (address, inner_port) = word.strip_prefix("--publish=")?.rsplit_once(':')?;
    let address: SocketAddr = address.parse().ok()?;
    if address.ip().is_unspecified() || address.ip().is_loopback() {
        return None;
    }
    let inside = SocketAddr::new(loopback_for(address.ip()), address.port());
    Some([
        format!("--label={LISTEN_LABEL}{inside}={address}"),
        format!("--publish={inside}:{inner_port}"),
    ])
}

impl Node {
    /// `given` is what kind puts after `run`.
    pub fn of(given: &[&str], balancer_image: Option<&str>) -> Self {
        let is_balancer = given.iter().any(|word| word.ends_with("role=external-load-balancer"));
        let mut arguments = vec![
            format!("--volume=/{CERTIFICATES_PATH}:/etc/ssl/certs/slipway.pem:ro"),
            LIMITS.into(),
        ];
        if is_balancer {
            // The balancer's PID 1 is a shell that ignores every other signal.
            arguments.push("--stop-signal=KILL".into());
        }
        for &word in given {
            let image = balancer_image.filter(|_| word.starts_with("docker.io/envoyproxy/envoy:"));
            match published_on_the_loopback(word) {
                Some(words) => arguments.extend(words),
                None => arguments.push(image.unwrap_or(word).into()),
            }
        }
        Self { arguments, is_balancer }
    }
}

/// Whether this is the log line that kind waits for.
pub fn ends_the_boot(line: &str) -> bool {
    line.split_once("Reached target ")
        .is_some_and(|(_, target)| target.contains("Multi-User System"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(given: &str, balancer_image: Option<&str>) -> String {
        Node::of(&given.split(' ').collect::<Vec<_>>(), balancer_image).arguments[2..].join(" ")
    }

    #[test]
    fn only_an_address_that_the_guest_lacks_is_replaced() {
        let kept = "--name a --publish=127.0.0.1:1:6443/TCP --publish=[::]:80:80/TCP --publish=0.0.0.0::80/tcp node";
        assert_eq!(changed(kept, Some("own")), kept);
        assert_eq!(
            changed("--publish=192.0.2.7:80:8/UDP --publish=[2001:db8::7]:81:8/tcp", None),
            "--label=dev.slipway.listen.127.0.2.7:80=192.0.2.7:80 --publish=127.0.2.7:80:8/UDP \
             --label=dev.slipway.listen.[::1]:81=[2001:db8::7]:81 --publish=[::1]:81:8/tcp"
        );
    }

    #[test]
    fn the_load_balancer_can_be_stopped_and_have_another_image() {
        let role = "--label io.x-k8s.kind.role=external-load-balancer";
        let given = format!("{role} docker.io/envoyproxy/envoy:v1");
        assert_eq!(changed(&given, Some("own")), format!("--stop-signal=KILL {role} own"));
        assert_eq!(changed(&given, None), format!("--stop-signal=KILL {given}"));
    }
}
