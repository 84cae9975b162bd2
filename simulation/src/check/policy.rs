//! Grants and notices keep to the policy. Each fact is judged before the books take it in.
//!
//! - `limit`: no queue is granted or promised more than its limit, and no outsider a reserved node.
//! - `protected`: no notice inside the minimum run time (but for a class's reserve), past the cap on
//!   preemptions, or to a class that cannot be preempted.
//! - `guarantee`: no other queue takes what a guarantee holds (but for a class's reserve).
//! - `no-right`: each notice has a cause: strength, a guarantee, a reserve, a loan, a spare, defragmenting or a
//!   reservation. A priority is strength only for a user who has the right to it.
//! - `passed`: where the order is by age, no user gets ahead of another's older, equal request without that right.

use super::books::{Books, Entry, Phase};
use super::recovery::SPARE_GRACE;
use super::terms::is_cut_short;
use super::{Fact, Part, Report};

pub(super) fn observe(books: &Books, fact: &Fact, report: &mut impl Report) {
    match fact {
        Fact::Granted { lease, parts, .. } => {
            let entry = &books.live[lease];
            if !matches!(entry.phase, Phase::Claiming { is_dated: true } | Phase::Keeping) {
                check_limits(books, *lease, |_, other| other.is_held(), report);
            }
            if !entry.is_staying() {
                check_nodes(books, *lease, parts, report);
            }
            check_turn(books, *lease, report);
        }
        Fact::Claimed { lease, parts, from, spares, decided } => {
            check_limits(books, *lease, |id, other| other.is_staying() && !from.contains(id), report);
            check_nodes(books, *lease, parts, report);
            from.iter().for_each(|other| check_taking(books, *lease, *other, spares, *decided, report));
            check_guarantees(books, *lease, from, report);
        }
        Fact::Cleared { lease } => {
            let entry = &books.live[lease];
            if books.rules.class(&entry.terms).is_pinned {
                report("protected", format!("a reservation evicts lease {lease}, which cannot be preempted"));
            }
            if entry.parts.iter().all(|part| books.rules.closed_to(&entry.terms, part.0.node()).is_none()) {
                report("no-right", format!("lease {lease} is evicted, and is in no reservation's way"));
            }
        }
        _ => {}
    }
}

/// Room that is claimed or gathered rightly goes out of turn, so a grant is judged only while there is none.
fn check_turn(books: &Books, lease: u64, report: &mut impl Report) {
    let (rules, granted) = (&books.rules, &books.live[&lease]);
    let is_simple = books.live.values().all(|entry| entry.is_held() || entry.phase == Phase::Waiting);
    if !(rules.is_plain() && rules.is_by_age && is_simple) {
        return;
    }
    let passed = books.live.range(..lease).find(|(_, older)| {
        older.phase == Phase::Waiting
            && older.terms.user != granted.terms.user
            && older.terms.need == granted.terms.need
            && rules.strength(&older.terms) >= rules.strength(&granted.terms)
            && !books.has_stepped_back(older)
    });
    if let Some((older, _)) = passed {
        report("passed", format!("lease {lease} passes lease {older} of another user without a right to"));
    }
}

fn check_limits(books: &Books, lease: u64, counts: impl Fn(&u64, &Entry) -> bool, report: &mut impl Report) {
    for (name, queue) in books.rules.path(&books.live[&lease].terms) {
        let inside = books.live.iter().filter(|(_, entry)| books.rules.is_in(&entry.terms, name));
        let total: u64 = inside
            .filter(|(id, it)| **id == lease || counts(id, it))
            .map(|(id, it)| if *id == lease { it.all_gpus() } else { it.gpus() })
            .sum();
        if let Some(limit) = queue.limit.filter(|limit| total > *limit) {
            report("limit", format!("lease {lease} takes queue {name} to {total}, past its {limit}"));
        }
    }
}

fn check_nodes(books: &Books, lease: u64, parts: &[Part], report: &mut impl Report) {
    let mut closed =
        parts.iter().filter_map(|part| books.rules.closed_to(&books.live[&lease].terms, part.0.node()));
    if closed.any(|during| during.contains(&books.wall)) {
        report("limit", format!("lease {lease} gets a node that is reserved for others"));
    }
}

/// `lease` takes the room that `other` holds or has claimed.
fn check_taking(
    books: &Books,
    lease: u64,
    other: u64,
    spares: &[usize],
    decided: u64,
    report: &mut impl Report,
) {
    let (rules, taker, victim) = (&books.rules, &books.live[&lease], &books.live[&other]);
    let is_for_reserve = books.is_within_reserve(taker);
    let (is_young, has_borrowed) = match &victim.phase {
        Phase::Running { since, passed } => {
            (is_cut_short(*since, rules.min_run, decided), passed.contains(&lease))
        }
        _ => (false, false),
    };
    let is_on_a_spare =
        victim.terms.grace <= SPARE_GRACE && victim.parts.iter().any(|part| spares.contains(&part.0.node()));
    let protections = [
        (rules.class(&victim.terms).is_pinned, "cannot be preempted"),
        (victim.is_held() && books.is_capped(victim), "has been preempted as often as it may be"),
        (is_young && !is_for_reserve && !is_on_a_spare, "has not had its minimum run time"),
    ];
    for (_, why) in protections.into_iter().filter(|(holds, _)| *holds) {
        report("protected", format!("lease {lease} takes the room of lease {other}, which {why}"));
    }

    let (ours, theirs) = (rules.strength(&taker.terms), rules.strength(&victim.terms));
    let topmost = rules.apart(&taker.terms, &victim.terms).pop();
    let is_owed =
        topmost.is_some_and(|(name, queue)| books.staying_in(name) + taker.lacking_gpus() <= queue.guarantee);
    let may_move = rules.defragments && ours == theirs && victim.gpus() < taker.all_gpus();
    if !(ours > theirs || is_owed || is_for_reserve || has_borrowed || is_on_a_spare || may_move) {
        report("no-right", format!("lease {lease} takes the room of lease {other} without a right to it"));
    }
}

fn check_guarantees(books: &Books, lease: u64, from: &[u64], report: &mut impl Report) {
    let (taker, victims) = (&books.live[&lease], || from.iter().map(|other| &books.live[other]));
    for victim in victims().filter(|_| !books.is_within_reserve(taker)) {
        for (name, queue) in books.rules.apart(&victim.terms, &taker.terms) {
            let lost: u64 = victims().filter(|it| books.rules.is_in(&it.terms, name)).map(Entry::gpus).sum();
            if books.staying_in(name) - lost + victim.gpus() <= queue.guarantee {
                report("guarantee", format!("lease {lease} takes what the guarantee of queue {name} holds"));
            }
        }
    }
}
