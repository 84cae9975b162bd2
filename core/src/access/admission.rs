//! Whether a caller may ask for a priority, a grace, a queue and a class.

use crate::ledger::Ledger;
use crate::model::{Caller, Class, Name, Refusal, RefusalKind, Request, Role, Span};

/// Checks `request` against the policy, and gives it its class, its time limit and its defaults.
pub fn admit(ledger: &Ledger, caller: &Caller, request: &mut Request) -> Result<(), Refusal> {
    // A member that reads only an older format would drop these two fields.
    if ledger.format() >= 6 {
        let shape = &mut request.shape;
        let lacks_an_amount = shape.cpus.0 == 0 || shape.memory.0 == 0;
        shape.takes_defaults = (shape.run_as.is_some() && lacks_an_amount).then_some(true);
        request.is_unprivileged = (caller.role != Role::Admin).then_some(true);
    }
    let (max_priority, max_grace) = (ledger.policy().max_priority_of(caller), ledger.policy().max_grace);
    if request.priority > max_priority {
        return Err(Refusal::priority_over_cap(request.priority, max_priority, &caller.user));
    }
    if let Some(grace) = request.grace.filter(|&grace| grace > max_grace) {
        return Err(Refusal::grace_over_cap(grace, max_grace));
    }
    check_queue(ledger, caller, request)?;
    let rules = ledger.rules();
    let queue_node = rules.queue_of(&caller.user, request.queue.as_ref());
    let max_time = rules.max_time(queue_node);
    if let Some((asked, (most, queue))) = request.time_limit.zip(max_time)
        && asked > most
        && caller.role != Role::Admin
    {
        let message =
            format!("time {asked} is above the {most} that queue {queue} allows (max_time in the policy)");
        return Err(Refusal::new(RefusalKind::Forbidden, message));
    }
    let class_time = admit_to_class(ledger, caller, request)?;
    let defaults = [rules.default_time(queue_node), max_time.map(|(most, _)| most), class_time];
    request.time_limit = request.time_limit.or(defaults.into_iter().flatten().min());
    Ok(())
}

/// Checks only what `new` asks for beyond `old`, so that a job may give something up even under a stricter policy.
/// Nothing but a move to another queue gives the job a time limit that it did not have.
pub fn admit_change(
    ledger: &Ledger,
    caller: &Caller,
    old: &Request,
    new: &mut Request,
) -> Result<(), Refusal> {
    let is_higher = new.priority > old.priority;
    let is_longer = new.is_longer_than(old);
    let is_moved = new.queue != old.queue;
    if !(is_higher || is_longer || is_moved || new.shape != old.shape) {
        return Ok(());
    }
    let mut asked = Request {
        priority: if is_higher { new.priority } else { 0 },
        time_limit: new.time_limit.filter(|_| is_longer || is_moved),
        grace: None,
        queue: new.queue.clone().filter(|name| is_moved || ledger.rules().queue(name).is_some()),
        ..new.clone()
    };
    admit(ledger, caller, &mut asked)?;
    match asked.time_limit.filter(|_| new.time_limit.is_none()) {
        Some(_) if is_longer && caller.role != Role::Admin => {
            let message = "the job's queue or class gives every job a time limit; ask for a longer one";
            return Err(Refusal::new(RefusalKind::Forbidden, message));
        }
        Some(limit) if is_moved && !is_longer => new.time_limit = Some(limit),
        _ => {}
    }
    if new.shape != old.shape {
        new.shape = asked.shape;
    }
    // An owner cannot take along to a larger request the right that an admin has given to this one.
    if caller.role != Role::Admin {
        new.is_unprivileged = asked.is_unprivileged;
    }
    Ok(())
}

/// Gives `request` its class, and returns the class's time limit.
fn admit_to_class(ledger: &Ledger, caller: &Caller, request: &mut Request) -> Result<Option<Span>, Refusal> {
    let training = ledger.policy().sharing.classes.get_key_value("training");
    request.class = request.class.take().or(training.map(|(name, _)| name.clone()));
    let Some(name) = &request.class else { return Ok(None) };
    let Some(class) = ledger.rules().class_of(request) else {
        let known = listed(ledger.rules().classes().map(|(name, _)| name));
        return Err(Refusal::new(
            RefusalKind::Invalid,
            format!("there is no class {name}; the classes are {known}"),
        ));
    };
    check_class(ledger, caller, request, name, class)
        .map_err(|why| Refusal::new(RefusalKind::Forbidden, why))?;
    Ok(class.time_limit)
}

fn check_queue(ledger: &Ledger, caller: &Caller, request: &Request) -> Result<(), Refusal> {
    let (rules, user) = (ledger.rules(), &caller.user);
    let is_open = |queue_node: &_| caller.role == Role::Admin || rules.is_member(user, queue_node);
    let advice = || match listed(
        rules.queues().filter(|queue_node| is_open(queue_node)).map(|queue_node| &queue_node.name),
    ) {
        names if names.is_empty() => "ask an admin to add them to a queue".into(),
        names => format!("{user} may use {names}"),
    };
    let queue_node = rules.queue_of(user, request.queue.as_ref());
    match &request.queue {
        Some(name) if *name != queue_node.name => {
            Err(Refusal::new(RefusalKind::Invalid, format!("there is no queue {name}; {}", advice())))
        }
        _ if !is_open(queue_node) => Err(Refusal::new(
            RefusalKind::Forbidden,
            format!("{user} is not a member of queue {}; {}", queue_node.name, advice()),
        )),
        _ => Ok(()),
    }
}

fn check_class(
    ledger: &Ledger,
    caller: &Caller,
    request: &Request,
    name: &Name,
    class: &Class,
) -> Result<(), String> {
    let (policy, user) = (ledger.policy(), &caller.user);
    if caller.role != Role::Admin && !class.members.is_empty() && !policy.sharing.lists(&class.members, user)
    {
        return Err(format!("{user} is not a member of class {name}"));
    }
    // A built-in class must not be a way round the caps of a policy that has never heard of it.
    if !policy.sharing.classes.contains_key(name) {
        let (priority, cap) =
            (i64::from(request.priority) + i64::from(class.priority), policy.max_priority_of(caller));
        if caller.role != Role::Admin && !class.is_preemptible {
            return Err(format!("class {name} is for admins until the policy has a [classes.{name}] table"));
        }
        if priority > i64::from(cap) {
            return Err(format!(
                "class {name} makes the priority {priority}, which is above {user}'s cap of {cap}"
            ));
        }
    }
    for (what, asked, most) in
        [("grace", request.grace, class.grace), ("time", request.time_limit, class.time_limit)]
    {
        if let Some((asked, most)) = asked.zip(most).filter(|(asked, most)| asked > most) {
            return Err(format!("{what} {asked} is above the {most} that class {name} allows"));
        }
    }
    Ok(())
}

fn listed<'a>(mut names: impl Iterator<Item = &'a Name>) -> String {
    const MOST_NAMED: usize = 12;
    let first = names.by_ref().take(MOST_NAMED).map(|name| &**name).collect::<Vec<_>>().join(", ");
    if names.next().is_some() { first + " and others" } else { first }
}
