//! The two calls of the CRI's image service that matter here: `ImageStatus` and `PullImage`.

use std::io::Write;
use std::os::unix::net::UnixStream;

use anyhow::{Result, bail};

use super::http2::{
    ACK, DATA, END_STREAM, Frame, PING, PREFACE, RST_STREAM, SETTINGS, push_varint,
};

/// The key of a message's first field, if that has a length. In both requests this field is an
/// `ImageSpec`, in which it is the image's name.
const FIRST_FIELD: u8 = 0x0a;
const CONTENT_TYPE: (&str, &str) = ("content-type", "application/grpc");

/// The length of the first field, and the bytes from its start on.
fn first_field(message: &[u8]) -> Option<(usize, &[u8])> {
    let rest = message.strip_prefix(&[FIRST_FIELD])?;
    let last = rest.iter().take(4).position(|byte| byte & 0x80 == 0)?;
    let (digits, contents) = rest.split_at(last + 1);
    let length = digits.iter().rev().fold(0, |sum, byte| (sum << 7) | usize::from(byte & 0x7f));
    Some((length, contents))
}

fn as_first_field(contents: &[u8]) -> Vec<u8> {
    let mut message = vec![FIRST_FIELD];
    push_varint(&mut message, contents.len());
    message.extend(contents);
    message
}

/// The body of a call whose request has only an image's name.
pub fn request_for(image: &str) -> Vec<u8> {
    let message = as_first_field(&as_first_field(image.as_bytes()));
    let mut body = vec![0];
    body.extend((message.len() as u32).to_be_bytes());
    body.extend(message);
    body
}

/// The image whose status a call asks for, from the start of its body. The method's name is in
/// compressed headers, but the kubelet's `PullImage` has further fields and its `RemoveImage` has an ID.
pub fn image_in_question(body: &[u8]) -> Option<String> {
    let (length, message) = body.strip_prefix(&[0])?.split_first_chunk::<4>()?;
    let (spec_length, spec) = first_field(message)?;
    let end_of_spec = message.len() - spec.len() + spec_length;
    if end_of_spec != u32::from_be_bytes(*length) as usize {
        return None;
    }
    let (name_length, name) = first_field(spec)?;
    String::from_utf8(name.get(..name_length)?.to_vec()).ok()
}

/// The answer that fails a call. The kubelet shows `cause` in the pod's status.
pub fn refusal(stream: u32, cause: &str) -> Frame {
    let is_plain = |letter: &char| matches!(letter, ' '..='~') && *letter != '%';
    let cause: String = cause.chars().filter(is_plain).take(1000).collect();
    let fields =
        [(":status", "200"), CONTENT_TYPE, ("grpc-status", "2"), ("grpc-message", cause.as_str())];
    Frame::headers(stream, END_STREAM, &fields)
}

/// Unlike `ctr`, this returns only when `ImageStatus` already gives the new image.
pub fn pull(mut runtime: &UnixStream, image: &str) -> Result<()> {
    let fields = [
        (":method", "POST"),
        (":scheme", "http"),
        (":path", "/runtime.v1.ImageService/PullImage"),
        (":authority", "localhost"),
        CONTENT_TYPE,
        ("te", "trailers"),
    ];
    runtime.write_all(PREFACE)?;
    Frame { kind: SETTINGS, flags: 0, stream: 0, payload: Vec::new() }.write(runtime)?;
    Frame::headers(1, 0, &fields).write(runtime)?;
    Frame { kind: DATA, flags: END_STREAM, stream: 1, payload: request_for(image) }
        .write(runtime)?;
    loop {
        let frame = Frame::read(runtime)?;
        match frame.kind {
            SETTINGS if frame.flags & ACK == 0 => {
                Frame { flags: ACK, payload: Vec::new(), ..frame }.write(runtime)?;
            }
            PING if frame.flags & ACK == 0 => Frame { flags: ACK, ..frame }.write(runtime)?,
            // A call that has failed has no body.
            DATA if !frame.payload.is_empty() => return Ok(()),
            kind if kind == RST_STREAM || frame.ends_stream() => {
                bail!("the pull has failed; `journalctl -u containerd` in the node has the cause")
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn body(message: &[u8]) -> Vec<u8> {
        [&[0][..], &(message.len() as u32).to_be_bytes()[..], message].concat()
    }

    #[test]
    fn only_a_request_for_a_status_names_an_image() {
        assert_eq!(request_for("a:1"), b"\0\0\0\0\x07\x0a\x05\x0a\x03a:1");
        assert_eq!(image_in_question(&request_for("a:1")).unwrap(), "a:1");
        // The pod's annotations follow the name, and may fill further frames.
        let spec = as_first_field(&[as_first_field(b"a:1"), vec![0x12; 40_000]].concat());
        assert_eq!(image_in_question(&body(&spec)[..100]).unwrap(), "a:1");
        let pull = [spec, vec![0x1a, 0]].concat();
        for other in [body(&pull), body(b""), body(b"\x0a\0"), body(b"\x0a\xff"), Vec::new()] {
            assert_eq!(image_in_question(&other), None);
        }
    }

    #[test]
    fn a_pull_succeeds_only_with_an_answer() {
        let answer = Frame { kind: DATA, flags: 0, stream: 1, payload: body(b"") };
        for (last, is_success) in
            [(answer, true), (refusal(1, "no"), false), (Frame::cancel(1), false)]
        {
            let (client, server) = UnixStream::pair().unwrap();
            let settings = Frame { kind: SETTINGS, flags: 0, stream: 0, payload: Vec::new() };
            settings.write(&server).and_then(|()| last.write(&server)).unwrap();
            assert_eq!(pull(&client, "a:1").is_ok(), is_success);
        }
    }
}
