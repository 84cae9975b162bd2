//! One command of a script, and the messages that its options spell.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::str::FromStr;

use gpulease::input::{Source, amounts, parse_policy};
use gpulease::model::{Node, Policy, Span};
use gpulease::wire::{self, api};

/// Options are taken out as they are read, so that a misspelt one is left over.
pub struct Line<'a> {
    pub verb: &'a str,
    /// The first word after the verb, unless that is an option.
    pub subject: &'a str,
    options: BTreeMap<&'a str, &'a str>,
}

impl<'a> Line<'a> {
    pub fn new(text: &'a str) -> Line<'a> {
        let mut words = text.split_whitespace().peekable();
        let verb = words.next().unwrap();
        let subject = words.next_if(|word| !word.contains('=')).unwrap_or_default();
        Line {
            verb,
            subject,
            options: words.map(|word| word.split_once('=').unwrap_or((word, ""))).collect(),
        }
    }

    pub fn finish(self) {
        assert!(self.options.is_empty(), "{} does not take {:?}", self.verb, self.options);
    }

    pub fn text(&mut self, key: &str) -> Option<&'a str> {
        self.options.remove(key)
    }

    pub fn flag(&mut self, key: &str) -> bool {
        self.text(key).is_some()
    }

    pub fn parse<T: FromStr<Err: Debug>>(&mut self, key: &str) -> Option<T> {
        self.text(key).map(|text| text.parse().unwrap())
    }

    pub fn span(&mut self, key: &str) -> Option<Span> {
        self.text(key).map(|text| amounts::duration(key, text).unwrap())
    }

    fn mib(&mut self, key: &str) -> Option<u64> {
        self.text(key).map(|text| amounts::size(key, text).unwrap().0)
    }

    fn cpu_milli(&mut self) -> Option<u64> {
        self.text("cpus").map(|text| amounts::cpus("cpus", text).unwrap().0)
    }

    fn list(&mut self, key: &str) -> Vec<String> {
        self.text(key).iter().flat_map(|list| list.split(',')).map(Into::into).collect()
    }

    pub fn request(&mut self) -> api::Request {
        message!(Request {
            gpus: self.parse("gpus"),
            gpu_memory_mib: self.mib("gpu-memory"),
            nodes: self.parse("nodes"),
            node: self.parse("node"),
            cpu_milli: self.cpu_milli(),
            memory_mib: self.mib("memory"),
            models: self.list("model"),
            min_gpu_memory_mib: self.mib("min-gpu-memory"),
            min_capability: self.parse("min-capability"),
            max_capability: self.parse("max-capability"),
            priority: self.parse("priority").unwrap_or(0),
            ttl_ms: Some(self.span("ttl").unwrap_or(Span::secs(3_600)).as_millis()),
            grace_ms: self.span("grace").map(Span::as_millis),
            time_limit_ms: self.span("time").map(Span::as_millis),
            spread: self.flag("spread"),
            queue: self.parse("queue"),
            class: self.parse("class"),
        })
    }

    pub fn nodes(&mut self) -> Vec<Node> {
        let (count, uuids, models) = (self.parse("gpus").unwrap(), self.list("uuids"), self.list("model"));
        let gpu = message!(Gpu {
            memory_mib: self.mib("gpu-memory").unwrap_or(16 << 10),
            capability: self.parse("capability"),
        });
        let cpu_milli = self.cpu_milli().unwrap_or(16_000);
        let memory_mib = self.mib("memory").unwrap_or(64 << 10);
        let nodes = self.subject.split(',').map(|name| {
            let mut gpus = vec![gpu.clone(); count];
            for (index, gpu) in gpus.iter_mut().enumerate() {
                gpu.index = index as u32;
                gpu.model = models.get(index).or(models.last()).map_or("T4", String::as_str).into();
                gpu.uuid = uuids.get(index).cloned().unwrap_or(format!("{name}-{index}"));
            }
            message!(Node { name: name.into(), cpu_milli: cpu_milli, memory_mib: memory_mib, gpus: gpus })
        });
        nodes.map(|node| wire::node_from(&node).unwrap()).collect()
    }

    pub fn policy(&mut self) -> Policy {
        let options = std::mem::take(&mut self.options);
        let text = options.iter().map(|(key, value)| format!("{key} = {value:?}\n")).collect();
        wire::policy_from(&parse_policy(&Source { path: "script".into(), text }).unwrap()).unwrap()
    }
}
