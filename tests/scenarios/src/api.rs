//! Quick requests to an API server, for when starting kubectl each time would be what is measured.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, TcpStream},
};

use anyhow::{Result, ensure};
use serde_json::Value;
use tombolo_lab::{Cluster, Host, Process};

use crate::{PATIENCE, traffic};

/// Goes through `kubectl proxy`, on the control plane's loopback.
pub struct Api {
    host: Host,
    _proxy: Process,
}

const PORT: u16 = 8001;

impl Api {
    pub fn open(cluster: &Cluster) -> Result<Self> {
        let (host, kubeconfig) =
            (cluster.control_plane(), cluster.kubeconfig().display().to_string());
        let proxy = host.spawn(&["kubectl", "--kubeconfig", &kubeconfig, "proxy"])?;
        crate::eventually("kubectl proxy", || {
            traffic::connect(&host, (Ipv4Addr::LOCALHOST, PORT))
        })?;
        Ok(Self { host, _proxy: proxy })
    }

    /// PATCH takes a merge patch.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let mut text = String::new();
        self.send(method, path, body)?.read_to_string(&mut text)?;
        Ok(serde_json::from_str(&text)?)
    }

    /// The events of a watch. `path` has its query.
    pub fn watch(&self, path: &str) -> Result<impl Iterator<Item = Result<Value>> + use<>> {
        Ok(self
            .send("GET", path, &Value::Null)?
            .lines()
            .map(|line| Ok(serde_json::from_str(&line?)?)))
    }

    fn send(&self, method: &str, path: &str, body: &Value) -> Result<BufReader<TcpStream>> {
        let mut stream = traffic::connect(&self.host, (Ipv4Addr::LOCALHOST, PORT))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let headers = format!(
            "Host: localhost\r\nContent-Type: application/{kind}\r\nContent-Length: {}",
            body.len()
        );
        stream
            .write_all(format!("{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes())?;
        let mut reader = BufReader::new(stream);
        let head: Vec<String> = (&mut reader)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        ensure!(
            head.first().is_some_and(|status| status.contains(" 20")),
            "{method} {path}: {head:?}"
        );
        Ok(reader)
    }
}
