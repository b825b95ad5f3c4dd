//! BusyBox under the names of the images that other projects' tests pull.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::json;
use slipway_images::archive::TarWriter;

use super::Registry;
use super::storage::Storage;
use crate::{Kit, Run, Sandbox};

/// A repository, its tags, and its command.
const IMAGES: [(&str, &str, &str); 11] = [
    ("library/alpine", "latest 3.13 3.13.12 3.14 3.15", "/bin/sh"),
    ("library/bash", "latest", "bash"),
    ("library/busybox", "latest glibc 1.35.0", "sh"),
    ("library/debian", "latest bookworm-slim bullseye-slim", "bash"),
    ("library/golang", "alpine", "/bin/sh"),
    ("library/hello-world", "latest", "echo Hello from Docker!"),
    ("library/mariadb", "latest", "serve 3306"),
    ("library/nginx", "latest alpine", "serve 80"),
    ("gtardif/sentences-api", "latest", "serve 8080"),
    ("gtardif/sentences-db", "latest", "serve 5432"),
    ("gtardif/sentences-web", "latest", "serve 80"),
];

const SCRIPTS: [(&str, &str); 4] = [
    ("bash", r#"exec sh "$@""#),
    ("curl", r#"for url; do :; done; exec wget -qO- "$url""#),
    ("printenv", r#"[ $# = 0 ] && exec env; env | sed -n "s/^$1=//p""#),
    ("serve", r#"trap 'exit 0' INT QUIT TERM; httpd -f -p "$1" -h /usr/share/nginx/html & wait"#),
];

const FILES: [(&str, &str); 4] = [
    (
        "etc/passwd",
        "root:x:0:0:root:/root:/bin/sh\ndaemon:x:1:1:daemon:/usr/sbin:/bin/false\n\
         nobody:x:65534:65534:nobody:/home:/bin/false\n",
    ),
    ("etc/group", "root:x:0:\ndaemon:x:1:\nwheel:x:10:root\nnobody:x:65534:\n"),
    ("usr/share/nginx/html/index.html", "Welcome to nginx!\n"),
    ("usr/share/nginx/html/words/noun", "{\"word\":\"ship\"}\n"),
];

fn write_layer(kit: &Kit, path: &Path) -> Result<()> {
    let mut layer = TarWriter::create(path)?;
    let directories = "bin dev etc home root usr usr/sbin usr/share usr/share/nginx usr/share/nginx/html \
        usr/share/nginx/html/words var";
    for directory in directories.split(' ') {
        layer.directory(directory, 0o755)?;
    }
    layer.directory("tmp", 0o1777)?;
    layer.symlink("usr/bin", "../bin")?;
    layer.copy("bin/busybox", 0o755, &kit.program("busybox"))?;
    let applets = Command::new(kit.program("busybox")).arg("--list").text();
    for applet in applets.lines().filter(|applet| *applet != "busybox") {
        layer.symlink(&format!("bin/{applet}"), "busybox")?;
    }
    for (name, script) in SCRIPTS {
        layer.file(&format!("bin/{name}"), 0o755, format!("#!/bin/sh\n{script}\n").as_bytes())?;
    }
    for (path, text) in FILES {
        layer.file(path, 0o644, text.as_bytes())?;
    }
    Ok(layer.finish()?)
}

/// Keeps its files in `home`.
pub fn serve(kit: &Kit, home: &Sandbox) -> Result<Registry> {
    let storage = Storage(home.path("stand-ins"));
    std::fs::create_dir(&storage.0)?;
    let archive = storage.0.join("layer.tar");
    write_layer(kit, &archive)?;
    let layer = storage.add_packed_layer(&archive)?;
    for (repository, tags, command) in IMAGES {
        let mut config = json!({ "Cmd": command.split(' ').collect::<Vec<_>>() });
        if let Some(port) = command.strip_prefix("serve ") {
            config["ExposedPorts"] = json!({ format!("{port}/tcp"): {} });
        }
        for tag in tags.split(' ') {
            // Without a label of its own, every image would have the same ID.
            config["Labels"] = json!({ "stands-for": format!("{repository}:{tag}") });
            storage.add_image(repository, tag, &[&layer], config.clone())?;
        }
    }
    Registry::serve(kit, home, &storage.0, &IMAGES.map(|(repository, ..)| repository))
}
