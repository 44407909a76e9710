//! Reads enough of a Corefile to add one server block, and keeps every other byte. No I/O.

use std::{net::IpAddr, ops::Range};

use tombolo_api::mcs::{SERVICE_ZONE, ZONE};

#[derive(Debug, Default, PartialEq)]
pub struct Corefile {
    /// Where the server that answers for the cluster listens.
    pub listener: Listener,
    /// What it imports between its server blocks.
    pub imports: Vec<String>,
    /// Whether it serves `clusterset.local` already.
    pub serves_zone: bool,
    /// Whether it has a block for `svc.clusterset.local`.
    pub serves_services: bool,
    /// Where the server that answers for the cluster sends all other names.
    pub upstreams: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listener {
    /// Absent where CoreDNS's default applies, which a flag can change.
    port: Option<String>,
    bind: Vec<String>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("its braces do not match")]
    Braces,
    #[error("a quote is not closed")]
    Quote,
    #[error("line {0} is in no server block")]
    Stray(usize),
    #[error("it has one of Tombolo's two marker lines without the other")]
    Markers,
    #[error("its port has a space, a quote or a #: write it plainly")]
    Listener,
}

const BEGIN: &str = "# BEGIN tombolo: edits between these marks are overwritten";
const BEGIN_PREFIX: &str = "# BEGIN tombolo";
const END: &str = "# END tombolo";
const BOM: char = '\u{feff}';

#[derive(Default)]
struct Server {
    keys: Vec<String>,
    bind: Vec<String>,
    upstreams: Vec<String>,
    has_kubernetes: bool,
}

impl Corefile {
    pub fn parse(text: &str) -> Result<Self, Unreadable> {
        let (mut corefile, mut servers) = (Self::default(), Vec::<Server>::new());
        let (mut depth, mut keys, mut keys_line) = (0_usize, Vec::<String>::new(), 0);
        for (number, words) in lines(text)? {
            if depth == 0 && keys.is_empty() && words[0] == "import" {
                corefile.imports.extend(words.into_iter().skip(1));
                continue;
            }
            // Keys go on over a line's end only after a comma.
            if depth == 0 && words[0] != "{" && keys.last().is_some_and(|key| !key.ends_with(',')) {
                return Err(Unreadable::Stray(keys_line));
            }
            for (at, word) in words.iter().enumerate() {
                let starts_directive = at == 0 || words[at - 1] == "{";
                match (word.as_str(), depth, servers.last_mut()) {
                    ("{", 0, _) => servers
                        .push(Server { keys: std::mem::take(&mut keys), ..Default::default() }),
                    ("}", 0, _) => return Err(Unreadable::Braces),
                    (_, 0, _) => {
                        keys.push(word.clone());
                        keys_line = number;
                    }
                    // These plugins can serve the zone from within another block.
                    (plugin @ ("kubernetes" | "multicluster"), 1.., Some(server))
                        if starts_directive =>
                    {
                        server.has_kubernetes |= plugin == "kubernetes";
                        corefile.serves_zone |=
                            words.iter().any(|word| word.trim_end_matches('.') == ZONE);
                    }
                    ("forward", 1, Some(server))
                        if starts_directive
                            && words.get(at + 1).is_some_and(|zone| zone == ".") =>
                    {
                        server.upstreams.extend(
                            words[at + 2..]
                                .iter()
                                .take_while(|w| !["{", "}"].contains(&w.as_str()))
                                .cloned(),
                        );
                    }
                    ("bind", 1, Some(server)) if starts_directive => {
                        server.bind.extend(
                            words[at + 1..]
                                .iter()
                                .take_while(|w| !["{", "}"].contains(&w.as_str()))
                                .cloned(),
                        );
                    }
                    _ => {}
                }
                depth = depth + usize::from(word == "{") - usize::from(word == "}");
            }
        }
        if depth > 0 {
            return Err(Unreadable::Braces);
        }
        if !keys.is_empty() {
            return Err(Unreadable::Stray(keys_line));
        }
        corefile.serves_zone |= servers.iter().any(|server| server.port_for(ZONE).is_some());
        corefile.serves_services =
            servers.iter().any(|server| server.port_for(SERVICE_ZONE).is_some());
        let main = servers.iter().max_by_key(|s| {
            (s.has_kubernetes, s.port_for("cluster.local").is_some(), s.port_for("").is_some())
        });
        if let Some(main) = main {
            let port = main.zones().next().and_then(|(_, port)| port);
            // It is part of a word, and is copied into our block without that word's quotes.
            let is_special = |c: char| c.is_whitespace() || "\"#\\".contains(c);
            if port.as_ref().is_some_and(|port| port.contains(is_special)) {
                return Err(Unreadable::Listener);
            }
            corefile.listener = Listener { port, bind: main.bind.clone() };
            corefile.upstreams.clone_from(&main.upstreams);
        }
        Ok(corefile)
    }
}

impl Server {
    /// Each zone without its final dot, and its port. Only plain DNS counts.
    fn zones(&self) -> impl Iterator<Item = (String, Option<String>)> {
        let keys = self
            .keys
            .iter()
            .flat_map(|key| key.trim_matches('"').split(','))
            .map(|key| key.trim_start_matches("dns://"));
        keys.filter(|key| !key.is_empty() && !key.contains("://")).map(|key| {
            let (zone, port) = key
                .split_once(':')
                .map_or((key, None), |(zone, port)| (zone, Some(port.to_owned())));
            (zone.trim_end_matches('.').to_ascii_lowercase(), port)
        })
    }

    fn port_for(&self, wanted: &str) -> Option<Option<String>> {
        self.zones().find(|(zone, _)| zone == wanted).map(|(_, port)| port)
    }
}

/// It has no cache, so that a change shows within one TTL.
pub fn block(listener: &Listener, server: IpAddr) -> String {
    block_for(ZONE, listener, server)
}

pub fn block_for(zone: &str, listener: &Listener, server: IpAddr) -> String {
    let port = listener.port.as_ref().map(|port| format!(":{port}")).unwrap_or_default();
    let bind = if listener.bind.is_empty() {
        String::new()
    } else {
        format!("    bind {}\n", listener.bind.join(" "))
    };
    format!("{zone}{port} {{\n{bind}    errors\n    loadbalance\n    forward . {server}\n}}\n")
}

/// Puts `block` in place of the marked one, or else first, where no line ending has to be added.
pub fn with_block(text: &str, block: &str) -> String {
    let start = text.len() - text.trim_start_matches(BOM).len();
    let place = marked(text).ok().flatten().unwrap_or(start..start);
    let marked = format!("{BEGIN}\n{block}{END}\n");
    let marked = if text.contains("\r\n") { marked.replace('\n', "\r\n") } else { marked };
    [&text[..place.start], &marked, &text[place.end..]].concat()
}

pub fn without_block(text: &str) -> Result<String, Unreadable> {
    let place = marked(text)?.unwrap_or(0..0);
    Ok([&text[..place.start], &text[place.end..]].concat())
}

fn marked(text: &str) -> Result<Option<Range<usize>>, Unreadable> {
    let mut at = text.len() - text.trim_start_matches(BOM).len();
    let (mut begins, mut ends) = (Vec::new(), Vec::new());
    for line in text[at..].split_inclusive('\n') {
        begins.extend(line.trim().starts_with(BEGIN_PREFIX).then_some(at));
        at += line.len();
        ends.extend((line.trim() == END).then_some(at));
    }
    match (&begins[..], &ends[..]) {
        ([], []) => Ok(None),
        (&[begin], &[end]) if begin < end => Ok(Some(begin..end)),
        _ => Err(Unreadable::Markers),
    }
}

/// The words of each line that has any, with its number. A quoted word keeps its quotes, so that
/// a quoted brace is no brace.
fn lines(text: &str) -> Result<Vec<(usize, Vec<String>)>, Unreadable> {
    let mut lines: Vec<(usize, Vec<String>)> = Vec::new();
    let (mut chars, mut number, mut is_new_line) =
        (text.trim_start_matches(BOM).chars().peekable(), 1, true);
    while let Some(first) = chars.next() {
        let mut word = String::from(first);
        match first {
            '\n' => (number, is_new_line) = (number + 1, true),
            '#' => while chars.next_if(|c| *c != '\n').is_some() {},
            '"' => loop {
                let next = chars.next().ok_or(Unreadable::Quote)?;
                word.push(next);
                number += usize::from(next == '\n');
                match next {
                    '\\' => word.extend(chars.next()),
                    '"' => break,
                    _ => {}
                }
            },
            _ if first.is_whitespace() => {}
            _ => word
                .extend(std::iter::from_fn(|| chars.next_if(|c| !c.is_whitespace() && *c != '#'))),
        }
        if first != '#' && !first.is_whitespace() {
            match lines.last_mut().filter(|_| !is_new_line) {
                Some((_, words)) => words.push(word),
                None => lines.push((number, vec![word])),
            }
            is_new_line = false;
        }
    }
    Ok(lines)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_port_that_would_need_quotes_is_refused_and_others_are_copied() {
        assert_eq!(Corefile::parse("\".:5 3\" {\n}\n"), Err(Unreadable::Listener));
        assert_eq!(Corefile::parse("\".:53\" {\n}\n").unwrap().listener.port.unwrap(), "53");
        let listener = Corefile::parse(".:{$PORT} {\n}\n").unwrap().listener;
        assert!(
            block(&listener, [10, 0, 0, 53].into()).starts_with("clusterset.local:{$PORT} {\n")
        );
    }

    const SERVER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 96, 0, 99));

    fn first_lines(text: &str) -> String {
        let block = block(&Corefile::parse(text).unwrap().listener, SERVER);
        block.split("    errors").next().unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_block_listens_where_the_clusters_own_server_does() {
        for (text, expected) in [
            (".:53 {\n kubernetes\n}", "clusterset.local:53 {"),
            (". {\n}", "clusterset.local {"),
            (
                "\u{feff}# a } comment\r\n.:5353\t{ # {\r\n\tkubernetes {\r\n\t}\r\n}\r\n",
                "clusterset.local:5353 {",
            ),
            (
                "(common) {\n errors\n}\nimport a/*.conf\ndns://.:1053\n{\n import common\n}\nx.org:54 {\n}",
                "clusterset.local:1053 {",
            ),
            (
                "a.org:54,\nb.org:54 {\n}\n.:{$PORT} {\n template A {\n answer \"{{ .Name }} \\\" } #\"\n }\n}",
                "clusterset.local:{$PORT} {",
            ),
            (
                "cluster.local:53 {\n bind 169.254.20.10 __PILLAR__\n}\n.:53 {\n bind lo\n}",
                "clusterset.local:53 { bind 169.254.20.10 __PILLAR__",
            ),
        ] {
            assert_eq!(first_lines(text), expected, "{text}");
        }
    }

    #[test]
    fn what_cannot_be_read_says_why() {
        for (text, error) in [
            (".:53 {\n", Unreadable::Braces),
            (".:53 {\n}\n}", Unreadable::Braces),
            (".:53 {\n log \"x\n}", Unreadable::Quote),
            ("\n.:53\nforward . 192.0.2.1\n", Unreadable::Stray(2)),
        ] {
            assert_eq!(Corefile::parse(text), Err(error), "{text}");
        }
        assert_eq!(without_block("# BEGIN tombolo\n.:53 {\n}\n"), Err(Unreadable::Markers));
    }

    #[test]
    fn a_zone_is_recognised_however_it_is_spelled() {
        for key in [
            "clusterset.local",
            "dns://ClusterSet.local.:53",
            "a.org clusterset.local",
            "a.org,clusterset.local",
            ". {\n multicluster clusterset.local\n}\na.org",
            ". {\n kubernetes cluster.local clusterset.local\n}\na.org",
        ] {
            assert!(Corefile::parse(&format!("{key} {{\n}}")).unwrap().serves_zone, "{key}");
        }
        assert!(
            !Corefile::parse("# clusterset.local\n. {\n kubernetes cluster.local\n}")
                .unwrap()
                .serves_zone
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn whatever_the_text_adding_is_repeatable_and_removing_restores_every_byte(
            text in "\u{feff}?([.a:{}#\" \té]|\n|\r\n){0,40}",
        ) {
            let block = block(&Corefile::parse(&text).unwrap_or_default().listener, SERVER);
            let wired = with_block(&text, &block);
            prop_assert_eq!(&with_block(&wired, &block), &wired);
            prop_assert_eq!(without_block(&wired), Ok(text.clone()));
            if Corefile::parse(&text).is_ok() {
                prop_assert!(Corefile::parse(&wired).is_ok_and(|wired| wired.serves_zone));
            }
        }
    }
}
