//! Checks that the parts of a policy agree with each other, at every time of the week.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Class, DEFAULT_QUEUE, Gpus, Invalid, Name, Ppm, Quota, Sharing, limits};

/// How many names an error lists.
const LISTED: usize = 8;

pub(super) fn check(sharing: &Sharing) -> Result<(), Invalid> {
    check_names(sharing)?;
    sharing.queues.keys().try_for_each(|name| check_path(sharing, name))?;
    check_quotas(sharing, &Scope::of(sharing, sharing.queues.keys()), &[])?;
    let changed = Scope::of(sharing, sharing.windows.values().flat_map(|window| window.queues.keys()));
    open_together(sharing).iter().try_for_each(|open| check_quotas(sharing, &changed, open))
}

/// The queues to look at. A large tree is not gone through again for each set of windows.
struct Scope<'a> {
    queues: BTreeSet<&'a Name>,
    /// What their children outside it are guaranteed.
    rest: BTreeMap<&'a Name, Promised>,
}

impl<'a> Scope<'a> {
    /// With their parents.
    fn of(sharing: &'a Sharing, names: impl Iterator<Item = &'a Name>) -> Scope<'a> {
        let queues: BTreeSet<_> =
            names.flat_map(|name| parent_of(sharing, name).into_iter().chain([name])).collect();
        let mut rest = BTreeMap::<_, Promised>::new();
        for (_, queue) in sharing.queues.iter().filter(|(name, _)| !queues.contains(name)) {
            let parent = queue.parent.iter().filter(|parent| queues.contains(parent));
            parent.for_each(|parent| rest.entry(parent).or_default().add(&queue.guarantee));
        }
        Scope { queues, rest }
    }
}

fn some_of<'a>(names: impl IntoIterator<Item = &'a str>, joint: &str) -> String {
    let mut names = names.into_iter();
    let first: Vec<_> = names.by_ref().take(LISTED).collect();
    first.into_iter().chain(names.next().map(|_| "...")).collect::<Vec<_>>().join(joint)
}

fn check_names(sharing: &Sharing) -> Result<(), Invalid> {
    let queues: BTreeSet<_> = sharing.queues.keys().map(|it| &**it).chain([DEFAULT_QUEUE]).collect();
    let classes: BTreeSet<_> = sharing.classes.keys().map(|it| &**it).chain(Class::BUILT_IN).collect();
    let check = |field: String, name: &Name, noun: &str, known: &BTreeSet<&str>| {
        if known.contains(&**name) {
            return Ok(());
        }
        let known = some_of(known.iter().copied(), ", ");
        Err(Invalid::new(&field, format!("names the unknown {noun} {name:?}; the policy has {known}")))
    };
    for (name, parent) in sharing.queues.iter().filter_map(|(name, it)| Some((name, it.parent.as_ref()?))) {
        let field = format!("queues.{name}.parent");
        if **name == *DEFAULT_QUEUE {
            return Err(Invalid::new(&field, "cannot be set: the default queue is always at the top"));
        }
        check(field, parent, "queue", &queues)?;
    }
    for (at, window) in &sharing.windows {
        for name in window.queues.keys() {
            check(format!("windows.{at}.queues.{name}"), name, "queue", &queues)?;
        }
        for name in window.classes.keys() {
            check(format!("windows.{at}.classes.{name}"), name, "class", &classes)?;
        }
    }
    let mut served = sharing.reservations.iter().filter_map(|(at, it)| Some((at, it.queue.as_ref()?)));
    served.try_for_each(|(at, name)| check(format!("reservations.{at}.queue"), name, "queue", &queues))
}

fn parent_of<'a>(sharing: &'a Sharing, name: &Name) -> Option<&'a Name> {
    sharing.queues.get(name)?.parent.as_ref()
}

fn check_path(sharing: &Sharing, name: &Name) -> Result<(), Invalid> {
    let upwards = || std::iter::successors(Some(name), |name| parent_of(sharing, name));
    if upwards().nth(limits::QUEUE_DEPTH).is_none() {
        return Ok(());
    }
    let mut seen = BTreeSet::new();
    let Some(again) = upwards().find(|name| !seen.insert(*name)) else {
        let problem = format!("puts it {} levels deep; the limit is {}", seen.len(), limits::QUEUE_DEPTH);
        return Err(Invalid::new(&format!("queues.{name}.parent"), problem));
    };
    let cycle = upwards().take(seen.len() + 1).skip_while(|name| *name != again).map(|name| &**name);
    let problem = format!("makes a cycle: {}; remove one of these parents", some_of(cycle, " -> "));
    Err(Invalid::new(&format!("queues.{again}.parent"), problem))
}

/// Each set of the windows that change a quota which is open at some time, in the order of their names.
pub fn open_together(sharing: &Sharing) -> BTreeSet<Vec<&Name>> {
    let mut windows: Vec<_> = sharing.windows.iter().collect();
    windows.retain(|(_, it)| it.queues.values().any(|it| it.guarantee.is_some() || it.limit.is_some()));
    let edges = windows.iter().flat_map(|(_, it)| [it.from, it.to % super::times::DAY_MINUTES]);
    let open = |day, minute| windows.iter().filter(move |(_, it)| it.is_open(day, minute)).map(|it| it.0);
    edges.flat_map(|minute| (0..7).map(move |day| open(day, minute).collect())).collect()
}

/// A quota in force, and the window that set it.
#[derive(Clone, Copy)]
struct Set<'a> {
    queue: &'a Name,
    key: &'static str,
    quota: &'a Quota,
    window: Option<&'a Name>,
}

impl Set<'_> {
    fn field(&self) -> String {
        let prefix = self.window.map(|window| format!("windows.{window}.")).unwrap_or_default();
        format!("{prefix}queues.{}.{}", self.queue, self.key)
    }
}

/// What guarantees come to.
#[derive(Clone, Default)]
pub struct Promised {
    by_model: Gpus,
    total: Ppm,
}

impl Promised {
    /// The GPUs of its models count towards those of any model.
    pub fn add(&mut self, quota: &Quota) {
        let (mut any, mut named) = (0, 0);
        for (model, gpus) in quota.entries() {
            model.into_iter().for_each(|model| self.by_model.shift(model, gpus, 1));
            *(if model.is_some() { &mut named } else { &mut any }) += gpus.0;
        }
        self.total.0 += any.max(named);
    }

    pub fn of(&self, model: Option<&Name>) -> Ppm {
        model.map_or(self.total, |_| self.by_model.of(model))
    }

    /// `None`, for any model, and then each that is named.
    pub fn models(&self) -> impl Iterator<Item = Option<&Name>> {
        [None].into_iter().chain(self.by_model.iter().map(|(model, _)| Some(model)))
    }

    pub(in crate::wire) fn by(quota: &Quota) -> Promised {
        let mut promised = Promised::default();
        promised.add(quota);
        promised
    }

    /// The first model of which this is more than a parent's `guarantee`, and how much that has.
    fn beyond<'a>(&'a self, guarantee: &'a Quota) -> Option<(Option<&'a Name>, Ppm)> {
        let is_covered = |model, gpus| guarantee.covering(&Gpus::one(model, gpus)).next().is_some();
        let uncovered = self.by_model.iter().filter(|&(model, gpus)| !is_covered(model, gpus));
        let named = guarantee.entries().filter(|(model, _)| model.is_some());
        let mut bounds = named
            .chain(uncovered.map(|(model, _)| (Some(model), Ppm(0))))
            .chain([(None, Promised::by(guarantee).total)]);
        bounds.find(|&(model, most)| self.of(model) > most)
    }
}

/// With the windows `open`, and no others.
fn check_quotas(sharing: &Sharing, scope: &Scope, open: &[&Name]) -> Result<(), Invalid> {
    let (mut guarantees, mut limits) = (BTreeMap::new(), BTreeMap::new());
    let usual = scope.queues.iter().filter_map(|&name| sharing.queues.get_key_value(name));
    let usual = usual.map(|(name, it)| (name, Some(&it.guarantee), Some(&it.limit), None));
    let changed = open.iter().flat_map(|&window| {
        let changes = sharing.windows[window].queues.iter();
        changes.map(move |(name, it)| (name, it.guarantee.as_ref(), it.limit.as_ref(), Some(window)))
    });
    for (queue, guarantee, limit, window) in usual.chain(changed) {
        guarantees.extend(guarantee.map(|quota| (queue, Set { queue, key: "guarantee", quota, window })));
        limits.extend(limit.map(|quota| (queue, Set { queue, key: "limit", quota, window })));
    }
    // The line to change is a window's if one is involved, since all was well without them.
    let fault = |involved: &[Set], bound: Option<Set>, problem: String| {
        let blamed = involved.iter().find(|set| set.window.is_some()).unwrap_or(&involved[0]);
        let windows = some_of(open.iter().map(|name| &***name), " and ");
        let when = if open.is_empty() { windows } else { format!(" during {windows}") };
        let is_bound = bound.is_some_and(|bound| (bound.queue, bound.key) == (blamed.queue, blamed.key));
        Invalid::new(
            &blamed.field(),
            format!("is too {}{when}: {problem}", if is_bound { "low" } else { "high" }),
        )
    };

    let mut children: BTreeMap<_, _> = scope.rest.keys().map(|&parent| (parent, Vec::new())).collect();
    for (&name, &guarantee) in guarantees.iter().filter(|(_, set)| !set.quota.is_empty()) {
        let parent = parent_of(sharing, name).filter(|parent| scope.queues.contains(parent));
        parent.into_iter().for_each(|it| children.entry(it).or_default().push(guarantee));
        let (promised, Some(&limit)) = (Promised::by(guarantee.quota), limits.get(name)) else { continue };
        if let Some((model, most)) = limit.quota.entries().find(|&(model, most)| promised.of(model) > most) {
            let more = Quota::describe(model, promised.of(model));
            let problem = format!("{name} is guaranteed {more}, above its limit of {most}");
            return Err(fault(&[guarantee, limit], Some(limit), problem));
        }
    }
    let none = Quota::default();
    for (parent, mut involved) in children {
        let (own, mut promised) =
            (guarantees.get(parent), scope.rest.get(parent).cloned().unwrap_or_default());
        involved.iter().for_each(|child| promised.add(child.quota));
        let Some((model, most)) = promised.beyond(own.map_or(&none, |own| own.quota)) else { continue };
        let family = sharing.queues.iter().filter(|(name, it)| {
            it.parent.as_ref() == Some(parent)
                && !guarantees.get(name).map_or(&it.guarantee, |set| set.quota).is_empty()
        });
        let names = some_of(family.map(|(name, _)| &**name), ", ");
        let more = Quota::describe(model, promised.of(model));
        let has = if most.0 == 0 { "none".into() } else { format!("only {most}") };
        let problem = format!(
            "the children of {parent} ({names}) are guaranteed {more}, and their parent {has}; \
             give {parent} a guarantee of at least that, or lower theirs"
        );
        involved.splice(..0, own.filter(|own| !own.quota.is_empty() || own.window.is_some()).copied());
        return Err(fault(&involved, own.copied(), problem));
    }
    Ok(())
}
