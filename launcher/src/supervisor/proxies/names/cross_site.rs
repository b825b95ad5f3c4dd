//! Detects cross-site requests from browsers.

use std::net::IpAddr;

use hyper::header::{HeaderMap, ORIGIN, REFERER, UPGRADE};
use hyper::{Method, Uri};

/// A request that needs the server's consent.
#[derive(Debug, PartialEq)]
pub struct CrossSite {
    /// As `scheme://host[:port]`. `None` if the page hides it.
    pub origin: Option<String>,
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn is_local(page: &Uri) -> bool {
    let host = page.host().unwrap_or_default().trim_matches(['[', ']']).to_ascii_lowercase();
    let is_loopback = host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
    is_loopback || host == "localhost" || host.ends_with(".localhost")
}

fn origin_of(page: &Uri) -> Option<String> {
    Some(format!("{}://{}", page.scheme_str()?, page.authority()?))
}

impl CrossSite {
    /// `None` for a request of a local page, of a program that is no browser, or of a link.
    pub fn of(method: &Method, headers: &HeaderMap) -> Option<Self> {
        let only_reads =
            [Method::GET, Method::HEAD].contains(method) && !headers.contains_key(UPGRADE);
        let is_suspect = match header(headers, "sec-fetch-site") {
            Some("same-origin" | "same-site" | "none") => false,
            // A form's POST is a navigation too, and a page can submit one without a click.
            Some(_) => {
                let is_top_level = header(headers, "sec-fetch-mode") == Some("navigate")
                    && header(headers, "sec-fetch-dest") == Some("document");
                !(only_reads && is_top_level)
            }
            // No browser sends Fetch Metadata over plain HTTP to a name outside `.localhost`, and
            // some send none for a WebSocket. A link has no `Origin`, and asks for a page.
            None => {
                let accepted = header(headers, "accept").unwrap_or("text/html");
                let may_be_a_link = only_reads && accepted.contains("text/html");
                headers.contains_key(ORIGIN) || (!may_be_a_link && headers.contains_key(REFERER))
            }
        };
        // Images and scripts are fetched without `Origin`. The origin `null` has no scheme.
        let page = headers.get(ORIGIN).or(headers.get(REFERER));
        let page = page.and_then(|value| Uri::try_from(value.as_bytes()).ok());
        let page = page.filter(|page| page.scheme().is_some());
        if !is_suspect || page.as_ref().is_some_and(is_local) {
            return None;
        }
        Some(Self { origin: page.as_ref().and_then(origin_of) })
    }

    /// `allowed` is a comma-separated list of origins, or `*`.
    pub fn is_allowed_by(&self, allowed: &str) -> bool {
        let mut entries = allowed.split(',').map(|entry| entry.trim().trim_end_matches('/'));
        entries.any(|entry| {
            entry == "*"
                || self.origin.as_ref().is_some_and(|origin| origin.eq_ignore_ascii_case(entry))
        })
    }
}

#[cfg(test)]
mod tests {
    use hyper::header::HeaderName;

    use super::*;

    /// `request` is a method, and headers as `name=value`. `site`, `mode` and `dest` are short for
    /// those of Fetch Metadata.
    fn judge(request: &str) -> Option<CrossSite> {
        let mut words = request.split(' ');
        let method: Method = words.next().unwrap().parse().unwrap();
        let mut headers = HeaderMap::new();
        for (name, value) in words.map(|word| word.split_once('=').unwrap()) {
            let prefix = if ["site", "mode", "dest"].contains(&name) { "sec-fetch-" } else { "" };
            let name: HeaderName = format!("{prefix}{name}").parse().unwrap();
            headers.insert(name, value.parse().unwrap());
        }
        CrossSite::of(&method, &headers)
    }

    #[test]
    fn another_sites_page_may_only_link_to_a_name() {
        for request in [
            "POST site=cross-site mode=no-cors dest=empty origin=https://other.example",
            "POST site=cross-site mode=navigate dest=document origin=https://other.example",
            "GET site=cross-site mode=navigate dest=iframe referer=https://other.example/",
            "GET site=cross-site mode=no-cors dest=image",
            "GET upgrade=websocket origin=https://other.example",
            "OPTIONS origin=https://other.example",
            "POST origin=null referer=http://localhost/",
            "POST referer=https://other.example/form",
            "POST origin=https://localhost.other.example",
        ] {
            assert!(judge(request).is_some(), "{request}");
        }
        for request in [
            "POST",
            "GET referer=https://other.example/",
            "GET site=cross-site mode=navigate dest=document referer=https://other.example/",
            "GET site=none mode=navigate dest=document",
            "POST site=same-origin origin=null",
            "POST site=cross-site mode=cors origin=http://localhost:3000",
            "GET site=cross-site mode=no-cors dest=image referer=http://127.0.0.1:3000/page",
            "GET upgrade=websocket origin=https://web.shop.slipway.localhost:7780",
            "POST origin=http://[::1]:3000",
        ] {
            assert_eq!(judge(request), None, "{request}");
        }
    }

    #[test]
    fn a_label_allows_exactly_the_origins_that_it_lists() {
        let named = judge("POST origin=https://app.example").unwrap();
        assert!(named.is_allowed_by("https://other.example, https://App.example/"));
        for allowed in ["", "http://app.example", "https://app.example:8443", "app.example"] {
            assert!(!named.is_allowed_by(allowed), "{allowed}");
        }
        let hidden = judge("POST origin=null").unwrap();
        assert!(hidden.is_allowed_by("*") && !hidden.is_allowed_by(""));
    }
}
