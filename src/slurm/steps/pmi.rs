//! The server of the Process Management Interface, versions 1 and 2, through which MPI libraries find their ranks.
//!
//! Each task talks on its channel. Version 1 has lines of `name=value` words. Version 2 begins with one such line,
//! and goes on with `name=value;` fields after six characters of length. Starting more processes is not offered.

use std::collections::BTreeMap;

use crate::wire::api::Step;

const MESSAGE_BYTES: usize = 64 << 10;
const STORED_BYTES: usize = 256 << 20;
const LENGTH_BYTES: usize = 6;

/// For a task on a node.
type Answer = (usize, u32, Vec<u8>);
type Fields = BTreeMap<String, String>;

#[derive(Default)]
struct Peer {
    node: usize,
    unread: Vec<u8>,
    is_version_2: bool,
}

pub struct Pmi {
    name: String,
    tasks: usize,
    /// Which ranks are on which node.
    mapping: String,
    peers: BTreeMap<u32, Peer>,
    /// By the node, for the values of one node, and the key.
    values: BTreeMap<(Option<usize>, String), String>,
    stored_bytes: usize,
    at_barrier: Vec<u32>,
    /// The tasks that wait for a value of their node, with its key.
    waiting: Vec<(u32, String)>,
    answers: Vec<Answer>,
}

/// Blocks of `(first node, nodes, ranks on each)`, in the order of the ranks.
fn mapping(step: &Step) -> String {
    let mut node_of = vec![0; step.tasks as usize];
    for (place, node) in step.nodes.iter().enumerate() {
        node.tasks.iter().for_each(|&rank| node_of[rank as usize] = place);
    }
    let mut blocks = Vec::<(usize, usize, usize)>::new();
    for run in node_of.chunk_by(|a, b| a == b) {
        match blocks.last_mut() {
            Some((first, nodes, each)) if *first + *nodes == run[0] && *each == run.len() => *nodes += 1,
            _ => blocks.push((run[0], 1, run.len())),
        }
    }
    format!(
        "(vector{})",
        blocks.iter().map(|(first, nodes, each)| format!(",({first},{nodes},{each})")).collect::<String>()
    )
}

impl Peer {
    /// `None` until a whole one has come.
    fn next_message(&mut self) -> Result<Option<Fields>, String> {
        let span = match self.is_version_2 {
            true => self.unread.get(..LENGTH_BYTES).map(|digits| {
                let length = String::from_utf8_lossy(digits).trim().parse().unwrap_or(usize::MAX);
                LENGTH_BYTES..length.saturating_add(LENGTH_BYTES)
            }),
            false => self.unread.iter().position(|&byte| byte == b'\n').map(|end| 0..end + 1),
        };
        if span.as_ref().map_or(self.unread.len(), |span| span.end) > MESSAGE_BYTES {
            return Err("it has sent what is no PMI message".into());
        }
        let Some(span) = span.filter(|span| span.end <= self.unread.len()) else { return Ok(None) };
        let text = String::from_utf8_lossy(&self.unread[span.clone()]).into_owned();
        self.unread.drain(..span.end);
        // Two semicolons stand for one in a value, which is kept and given back as it was sent.
        let (text, between) =
            if self.is_version_2 { (text.replace(";;", "\0"), ';') } else { (text.trim_end().into(), ' ') };
        let fields = text.split(between).filter_map(|field| field.split_once('='));
        Ok(Some(fields.map(|(name, value)| (name.into(), value.replace('\0', ";;"))).collect()))
    }
}

impl Pmi {
    pub fn new(job: u64, step: &Step) -> Pmi {
        let (peers, values, at_barrier, waiting, answers) = Default::default();
        let (name, tasks) = (format!("{job}.{}", step.number), step.tasks as usize);
        Pmi {
            name,
            tasks,
            mapping: mapping(step),
            peers,
            values,
            stored_bytes: 0,
            at_barrier,
            waiting,
            answers,
        }
    }

    pub fn variables(&self, rank: u32) -> [String; 3] {
        [format!("PMI_JOBID={}", self.name), format!("PMI_RANK={rank}"), format!("PMI_SIZE={}", self.tasks)]
    }

    /// Takes what a task has written, and returns what to write to tasks. It fails if the step must be killed.
    pub fn take(&mut self, node: usize, task: u32, data: &[u8]) -> Result<Vec<Answer>, String> {
        self.peers.entry(task).or_insert(Peer { node, ..Peer::default() }).unread.extend(data);
        while let Some(fields) = self.peers.entry(task).or_default().next_message()? {
            self.serve(task, &fields)?;
        }
        Ok(std::mem::take(&mut self.answers))
    }

    fn answer(&mut self, task: u32, text: &str) {
        let peer = &self.peers[&task];
        let data = if peer.is_version_2 {
            format!("{:<LENGTH_BYTES$}{text}", text.len())
        } else {
            format!("{text}\n")
        };
        self.answers.push((peer.node, task, data.into()));
    }

    fn store(&mut self, node: Option<usize>, key: &str, value: &str) -> Result<(), String> {
        self.stored_bytes += key.len() + value.len() + size_of::<[String; 3]>();
        self.values.insert((node, key.into()), value.into());
        if self.stored_bytes > STORED_BYTES {
            Err(format!("the step has stored over {} MiB through PMI", STORED_BYTES >> 20))
        } else {
            Ok(())
        }
    }

    fn value(&self, node: Option<usize>, key: &str) -> Option<String> {
        match key {
            "PMI_process_mapping" => Some(self.mapping.clone()),
            "universeSize" => Some(self.tasks.to_string()),
            _ => self.values.get(&(node, key.into())).cloned(),
        }
    }

    fn answer_lookup(&mut self, task: u32, command: &str, value: Option<String>) {
        let found = value.map_or("found=FALSE;".into(), |value| format!("found=TRUE;value={value};"));
        self.answer(task, &format!("cmd={command}-response;rc=0;{found}"));
    }

    fn enter_barrier(&mut self, task: u32) {
        self.at_barrier.push(task);
        if self.at_barrier.len() == self.tasks {
            for task in std::mem::take(&mut self.at_barrier) {
                let is_version_2 = self.peers[&task].is_version_2;
                self.answer(
                    task,
                    if is_version_2 { "cmd=kvs-fence-response;rc=0;" } else { "cmd=barrier_out rc=0" },
                );
            }
        }
    }

    fn serve(&mut self, task: u32, fields: &Fields) -> Result<(), String> {
        let field = |name: &str| fields.get(name).map_or("", String::as_str);
        let (command, key, value) = (field("cmd"), field("key"), field("value"));
        let (node, tasks, name) = (self.peers[&task].node, self.tasks, self.name.clone());
        match command {
            "abort" => return Err(format!("it has aborted the step {}", field("msg")).trim_end().into()),
            "init" => {
                let (version, subversion) = if field("pmi_version") == "2" { (2, 0) } else { (1, 1) };
                self.answer(
                    task,
                    &format!("cmd=response_to_init rc=0 pmi_version={version} pmi_subversion={subversion}"),
                );
                self.peers.entry(task).or_default().is_version_2 = version == 2;
            }
            "barrier_in" | "kvs-fence" => self.enter_barrier(task),
            "get_maxes" => self.answer(task, "cmd=maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024"),
            "get_appnum" => self.answer(task, "cmd=appnum rc=0 appnum=0"),
            "get_universe_size" => self.answer(task, &format!("cmd=universe_size rc=0 size={tasks}")),
            "get_my_kvsname" => self.answer(task, &format!("cmd=my_kvsname rc=0 kvsname={name}")),
            "put" => self.store(None, key, value).map(|()| self.answer(task, "cmd=put_result rc=0"))?,
            "get" => {
                let result = self
                    .value(None, key)
                    .map_or("rc=1 msg=no_such_key".into(), |value| format!("rc=0 value={value}"));
                self.answer(task, &format!("cmd=get_result {result}"));
            }
            "finalize" if !self.peers[&task].is_version_2 => self.answer(task, "cmd=finalize_ack rc=0"),
            "finalize" => self.answer(task, "cmd=finalize-response;rc=0;"),
            "fullinit" => {
                let place = format!("rank={task};size={tasks};appnum=0;debugged=FALSE;pmiverbose=FALSE;");
                self.answer(
                    task,
                    &format!("cmd=fullinit-response;rc=0;pmi-version=2;pmi-subversion=0;{place}"),
                );
            }
            "job-getid" => self.answer(task, &format!("cmd=job-getid-response;rc=0;jobid={name};")),
            "kvs-put" => {
                self.store(None, key, value).map(|()| self.answer(task, "cmd=kvs-put-response;rc=0;"))?
            }
            "kvs-get" | "info-getjobattr" => self.answer_lookup(task, command, self.value(None, key)),
            "info-getnodeattr" => match self.value(Some(node), key) {
                None if field("wait").eq_ignore_ascii_case("true") && self.waiting.len() < tasks => {
                    self.waiting.push((task, key.into()))
                }
                found => self.answer_lookup(task, command, found),
            },
            "info-putnodeattr" => {
                self.store(Some(node), key, value)?;
                self.answer(task, "cmd=info-putnodeattr-response;rc=0;");
                let is_served =
                    |(task, wanted): &mut (u32, String)| wanted == key && self.peers[task].node == node;
                for (task, _) in self.waiting.extract_if(.., is_served).collect::<Vec<_>>() {
                    self.answer_lookup(task, "info-getnodeattr", Some(value.into()));
                }
            }
            _ => {
                return Err(format!(
                    "it has sent the PMI command \"{command}\", which is not offered; start it with mpirun"
                ));
            }
        }
        Ok(())
    }
}
