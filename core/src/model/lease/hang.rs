//! The evidence of a hang, and the rank that it points to.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use minicbor::{Decode, Encode};

use crate::model::{NodeName, Span, Text, limits};

/// Ranks whose last progress is closer together than this have stopped at the same time.
const SAME_MOMENT: Span = Span::secs(2);

/// From the most ordinary to the most telling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
pub enum ProcessState {
    #[default]
    #[n(0)]
    Sleeping,
    #[n(1)]
    Running,
    /// In a call to a driver or a file system that cannot be interrupted.
    #[n(2)]
    Blocked,
    /// By a signal or a debugger.
    #[n(3)]
    Stopped,
}

/// One rank of a hung job, in short. The attempt's log has the whole.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct RankEvidence {
    /// The `RANK` of its process, or else the rank of its node.
    #[n(0)]
    pub rank: u32,
    #[n(1)]
    pub state: ProcessState,
    #[n(2)]
    pub step: Option<u64>,
    /// Since its last progress, if it has made any.
    #[n(3)]
    pub quiet: Option<Span>,
    /// The innermost frame of its main Python thread.
    #[n(4)]
    pub frame: Option<Text>,
    /// The number of the last collective that it has begun, from PyTorch's flight recorder.
    #[n(5)]
    pub collective: Option<u64>,
}

/// What the evidence of a hang shows.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Diagnosis {
    /// The first of the ranks that stand out.
    #[n(0)]
    pub rank: Option<u32>,
    /// Set if all the ranks that stand out are on one node.
    #[n(1)]
    pub node: Option<NodeName>,
    /// For people. It quotes nothing of the job's code, so everyone may see it.
    #[n(2)]
    pub summary: Text,
}

/// A job's latest hang.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Hang {
    #[n(0)]
    pub attempt: u32,
    #[n(1)]
    pub diagnosis: Diagnosis,
    /// At most [`limits::KEPT_EVIDENCE`], those of the diagnosis's node first.
    #[n(2)]
    pub ranks: Vec<(NodeName, RankEvidence)>,
}

pub type EvidenceByNode = BTreeMap<NodeName, Vec<RankEvidence>>;
type Rank<'a> = (&'a NodeName, &'a RankEvidence);
/// The ranks that stand out, and how.
type Finding<'a> = (Vec<Rank<'a>>, String);
type Sign = for<'a> fn(&[Rank<'a>]) -> Option<Finding<'a>>;

/// From the surest sign to the weakest.
const SIGNS: [Sign; 6] = [
    |ranks| in_state(ranks, ProcessState::Stopped),
    |ranks| behind(ranks, "collective", |rank| rank.collective),
    |ranks| behind(ranks, "step", |rank| rank.step),
    |ranks| in_state(ranks, ProcessState::Blocked),
    elsewhere_in_the_code,
    first_to_stop,
];

/// `odd` stand out if they are at most half of `all`.
fn minority<'a>(odd: Vec<Rank<'a>>, all: usize, how: String) -> Option<Finding<'a>> {
    (!odd.is_empty() && 2 * odd.len() <= all).then_some((odd, how))
}

fn in_state<'a>(ranks: &[Rank<'a>], state: ProcessState) -> Option<Finding<'a>> {
    let odd = ranks.iter().copied().filter(|(_, rank)| rank.state == state).collect();
    minority(odd, ranks.len(), format!("was {state}"))
}

fn behind<'a>(
    ranks: &[Rank<'a>],
    unit: &str,
    count: fn(&RankEvidence) -> Option<u64>,
) -> Option<Finding<'a>> {
    let counts: Vec<_> = ranks.iter().filter_map(|(_, rank)| count(rank)).collect();
    let (least, most) = (*counts.iter().min()?, *counts.iter().max()?);
    let odd = ranks.iter().copied().filter(|(_, rank)| count(rank) == Some(least)).collect();
    minority(odd, counts.len(), format!("was at {unit} {least} while others had reached {most}"))
}

fn elsewhere_in_the_code<'a>(ranks: &[Rank<'a>]) -> Option<Finding<'a>> {
    let mut counts = BTreeMap::<_, usize>::new();
    ranks
        .iter()
        .filter_map(|(_, rank)| rank.frame.as_ref())
        .for_each(|it| *counts.entry(it).or_default() += 1);
    let all: usize = counts.values().sum();
    let (usual, _) = counts.into_iter().find(|(_, count)| 2 * count > all)?;
    let is_odd = |(_, rank): &Rank<'_>| rank.frame.as_ref().is_some_and(|frame| frame != usual);
    minority(
        ranks.iter().copied().filter(is_odd).collect(),
        all,
        "had another Python stack than the rest".into(),
    )
}

fn first_to_stop<'a>(ranks: &[Rank<'a>]) -> Option<Finding<'a>> {
    let mut known: Vec<_> = ranks.iter().filter_map(|&rank| Some((rank.1.quiet?, rank))).collect();
    known.sort_by_key(|(quiet, _)| std::cmp::Reverse(*quiet));
    let (longest, _) = *known.first()?;
    let with_first = known.partition_point(|(quiet, _)| longest.0 - quiet.0 < SAME_MOMENT.0);
    let lead = Span(longest.0 - known.get(with_first)?.0.0);
    // A rank that prints only now and then has been quiet for long without being at fault.
    let is_just_before = 2 * lead.0 <= longest.0;
    let odd = known[..with_first].iter().map(|(_, rank)| *rank).collect();
    let how = format!("went quiet {} before the others", Span::secs(lead.as_millis() / 1_000));
    minority(odd, known.len(), how).filter(|_| is_just_before)
}

impl Diagnosis {
    pub fn of(evidence: &EvidenceByNode) -> Diagnosis {
        let ranks: Vec<_> =
            evidence.iter().flat_map(|(node, ranks)| ranks.iter().map(move |rank| (node, rank))).collect();
        let Some((mut odd, how)) = SIGNS.iter().find_map(|sign| sign(&ranks)) else {
            return Diagnosis { rank: None, node: None, summary: "no rank stands out".into() };
        };
        odd.sort_by_key(|(_, rank)| rank.rank);
        let (node, first) = odd[0];
        let nodes: BTreeSet<_> = odd.iter().map(|(node, _)| node).collect();
        let more = match odd.len() - 1 {
            0 => String::new(),
            more => format!(", like {}", crate::model::count(more, "other rank")),
        };
        let summary = Text::clip(&format!("rank {} on {node} {how}{more}", first.rank));
        Diagnosis { rank: Some(first.rank), node: (nodes.len() == 1).then(|| node.clone()), summary }
    }
}

impl Hang {
    pub fn new(attempt: u32, diagnosis: Diagnosis, evidence: &EvidenceByNode) -> Hang {
        let mut ranks: Vec<_> =
            evidence.iter().flat_map(|(node, ranks)| ranks.iter().map(move |rank| (node, rank))).collect();
        ranks.sort_by_key(|(node, rank)| {
            (diagnosis.rank != Some(rank.rank), diagnosis.node.as_ref() != Some(node), rank.rank)
        });
        let kept = ranks.into_iter().take(limits::KEPT_EVIDENCE);
        Hang { attempt, diagnosis, ranks: kept.map(|(node, rank)| (node.clone(), rank.clone())).collect() }
    }
}

impl fmt::Display for ProcessState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            ProcessState::Sleeping => "sleeping",
            ProcessState::Running => "running",
            ProcessState::Blocked => "blocked in the kernel",
            ProcessState::Stopped => "stopped",
        })
    }
}
