//! Brings each fault about, and waits for the cluster to recover.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use nix::errno::Errno;
use nix::sys::signal::Signal;

use super::{Fault, Injected, Step};
use crate::cluster::{CLIENTS, Control, was_killed};
use crate::history::{Change, Injection, MemberId, Period};
use crate::stage::Stage;
use crate::wait::{self, pause};

/// Often over before the election is.
const BRIEF_MS: Range<u64> = 0..400;
/// Often longer than a TTL.
const LONG_MS: Range<u64> = 400..1_400;

fn injected(detail: String, hold_ms: Range<u64>) -> Injected {
    Injected { detail, killed_leader: None, hold_ms }
}

impl Stage {
    /// Injects, holds, heals, and returns once writes are acknowledged again.
    pub async fn play(&mut self, Step { backdrop, fault, mut rng }: Step) -> Result<()> {
        let (first, mut hold_ms) = (self.recorder.history().faults.len(), BRIEF_MS);
        for fault in backdrop.into_iter().chain([fault]) {
            let leader = self.leader().await?;
            let from = self.recorder.now();
            let done = self.inject(fault, leader, &mut rng).await.with_context(|| fault.name())?;
            let (Injected { detail, killed_leader, .. }, period) =
                (done.clone(), Period { from, until: from });
            self.recorder.history().faults.push(Injection {
                kind: fault.name(),
                detail,
                period,
                killed_leader,
            });
            hold_ms = done.hold_ms;
        }
        pause(rng.u64(hold_ms)).await;
        let healed = self.recorder.now();
        self.recorder.history().faults[first..].iter_mut().for_each(|fault| fault.period.until = healed);
        self.recover().await?;
        pause(rng.u64(50..300)).await;
        Ok(())
    }

    async fn inject(&mut self, fault: Fault, leader: MemberId, rng: &mut Rng) -> Result<Injected> {
        let mut all = self.cluster.ids();
        rng.shuffle(&mut all);
        let (anyone, minority) = (if rng.bool() { leader } else { all[0] }, all.len() / 2);
        let followers: Vec<_> = all.iter().copied().filter(|&id| id != leader).collect();
        let network = &self.cluster.network;
        Ok(match fault {
            Fault::KillLeader => self.kill_leader(leader)?,
            Fault::KillFollower => {
                let victims = &followers[..rng.usize(1..=minority)];
                self.cluster.kill(victims)?;
                injected(format!("{victims:?}"), LONG_MS)
            }
            Fault::KillAll => {
                self.cluster.kill(&all)?;
                injected(String::new(), 0..1_200)
            }
            Fault::KillInGrace => {
                self.middle_of_a_grace().await?;
                self.kill_leader(self.leader().await?)?
            }
            Fault::KillInSnapshot => self.die_at(anyone, rng.i64(1..=3)).await?,
            Fault::KillInCompaction => self.die_at(anyone, rng.i64(4..=9)).await?,
            Fault::KillInInstall => {
                self.leave_behind_snapshot(followers[0]).await?;
                self.die_at(followers[0], rng.i64(1..=5)).await?
            }
            Fault::PauseLeader => {
                self.cluster.member(leader).signal(Signal::SIGSTOP);
                injected(format!("{leader}"), LONG_MS)
            }
            Fault::PauseHolder => {
                self.holders.iter_mut().for_each(|holder| holder.signal(Signal::SIGSTOP));
                injected(String::new(), LONG_MS)
            }
            Fault::IsolateLeader => {
                network.split(&[leader]);
                injected(format!("{leader}"), LONG_MS)
            }
            Fault::RefuseLeader => {
                network.refuse_peers_of(leader);
                injected(format!("{leader}"), BRIEF_MS)
            }
            Fault::BadLink => {
                let (follower, refuses) = (followers[0], rng.bool());
                let is_bad = |from, to| [(leader, follower), (follower, leader)].contains(&(from, to));
                match refuses {
                    true => network.refuse(is_bad),
                    false => network.cut(is_bad),
                }
                let state = if refuses { "refuses" } else { "is cut" };
                injected(format!("{leader} to {follower} {state}"), LONG_MS)
            }
            Fault::Partition => {
                network.split(&all[..minority]);
                injected(format!("{:?} from the rest", &all[..minority]), LONG_MS)
            }
            Fault::OneWayPartition => {
                let (outward, by_connection) = (rng.bool(), rng.bool());
                let is_cut =
                    |from, to| from != CLIENTS && to != CLIENTS && anyone == if outward { from } else { to };
                match by_connection {
                    true => network.change(|from, to, link| link.holds_requests |= is_cut(from, to)),
                    false => network.cut(is_cut),
                }
                let verb =
                    [["receive", "send"], ["be called", "call"]][by_connection as usize][outward as usize];
                injected(format!("{anyone} cannot {verb}"), LONG_MS)
            }
            Fault::BridgePartition => {
                let (left, right) = all[1..].split_at(minority);
                let crosses = |from, to| left.contains(&from) && right.contains(&to);
                network.cut(|from, to| crosses(from, to) || crosses(to, from));
                injected(format!("{left:?} and {right:?} meet only at {}", all[0]), LONG_MS)
            }
            Fault::CutClients => {
                let is_deaf = rng.bool();
                network.cut(|from, to| CLIENTS == if is_deaf { to } else { from });
                injected(if is_deaf { "answers" } else { "calls" }.into(), LONG_MS)
            }
            Fault::Delay => {
                network.change(|_, _, link| link.delay = Duration::from_millis(rng.u64(..60)));
                injected(String::new(), LONG_MS)
            }
            Fault::Reset => {
                for _ in 0..5 {
                    network.change(|_, _, link| link.resets += u64::from(rng.bool()));
                    pause(rng.u64(..150)).await;
                }
                injected(String::new(), 0..1)
            }
            Fault::ClockJump => {
                injected(self.set_each(Control::WallClockSecs, -3_600..3_601, rng)? + " s", BRIEF_MS)
            }
            Fault::SlowDisk => injected(self.set_each(Control::SyncDelayMs, 1..60, rng)? + " ms", LONG_MS),
            Fault::StalledDisk => {
                self.cluster.member(leader).machine.set(Control::SyncDelayMs, i64::MAX)?;
                injected(format!("{leader}"), LONG_MS)
            }
            Fault::FailingDisk => {
                let control = if rng.bool() { Control::WriteError } else { Control::SyncError };
                self.break_disk(anyone, control, Errno::EIO).await?
            }
            Fault::FullDisk => self.break_disk(anyone, Control::WriteError, Errno::ENOSPC).await?,
            Fault::PowerLoss => self.cut_power(&[anyone], rng).await?,
            Fault::PowerLossAll => self.cut_power(&all, rng).await?,
            Fault::WipeFollower => {
                self.wipe(followers[0]).await?;
                injected(format!("{}", followers[0]), 0..1)
            }
            Fault::PutBackFollower => {
                self.put_back(followers[0], rng.u64(LONG_MS)).await?;
                injected(format!("{}", followers[0]), 0..1)
            }
            Fault::RollingRestart => injected(self.restart_each(&all).await?, 0..1),
            Fault::TransferLeader => injected(self.transfer(followers[0]).await?, BRIEF_MS),
            Fault::ReplaceMember => injected(self.replace(anyone, rng.bool()).await?, 0..1),
            Fault::RenewCertificates => injected(self.renew_certificates().await?, BRIEF_MS),
            Fault::RotateCa => {
                let victims = match rng.u8(..3) {
                    0 => vec![leader],
                    1 => vec![followers[0]],
                    _ => all,
                };
                injected(self.rotate_ca(&victims, rng.u64(..1_500)).await?, 0..1)
            }
            Fault::Flood => {
                injected(self.rivals.as_ref().context("there is no greedy user")?.flood(rng).await?, 0..1)
            }
            Fault::Backup => injected(self.back_up().await?, 0..1),
        })
    }

    fn kill_leader(&mut self, leader: MemberId) -> Result<Injected> {
        let killed_leader = Some(self.recorder.now());
        self.cluster.kill(&[leader])?;
        Ok(Injected { detail: format!("{leader}"), killed_leader, hold_ms: BRIEF_MS })
    }

    /// Returns 200 ms after a notice to a lease that has not ended since. No grace is under 500 ms.
    async fn middle_of_a_grace(&self) -> Result<()> {
        wait::until("a lease under notice", async || {
            let start = self.recorder.history().sightings.len();
            pause(20).await;
            let changes = || -> Vec<_> {
                self.recorder.history().sightings[start..]
                    .iter()
                    .filter_map(|seen| seen.event.change)
                    .collect()
            };
            let (victim, _) = changes().into_iter().find(|(_, change)| *change == Change::Notice)?;
            pause(200).await;
            changes()
                .iter()
                .all(|change| !matches!(change, (id, Change::Ended(_)) if *id == victim))
                .then_some(())
        })
        .await
    }

    /// Has `id` kill itself at `step` of its next snapshot, as [`Control::DieAtStep`] counts.
    pub async fn die_at(&mut self, id: MemberId, step: i64) -> Result<Injected> {
        let member = self.cluster.member(id);
        member.machine.set(Control::DieAtStep, step)?;
        member.start()?;
        let status = member.exit().await?;
        ensure!(was_killed(status), "coordinator {id} crashed ({status}): {}", member.last_words());
        Ok(injected(format!("{id} at step {step}"), BRIEF_MS))
    }

    /// Kills `id`, and waits until the others have compacted away the entries that it needs next.
    pub async fn leave_behind_snapshot(&mut self, id: MemberId) -> Result<()> {
        self.cluster.kill(&[id])?;
        let leader_state = async || self.state_of(self.leader().await.ok()?).await;
        let mut passed =
            wait::until("the leader's state", async || leader_state().await?.applied_index).await?;
        // The entries just before a snapshot are kept until the next.
        for _ in 0..2 {
            let newer = async || leader_state().await?.snapshot_index.filter(|&index| index > passed);
            passed = wait::until("a snapshot", newer).await?;
        }
        Ok(())
    }

    fn set_each(&mut self, control: Control, range: Range<i64>, rng: &mut Rng) -> Result<String> {
        let values = self.cluster.ids().into_iter().map(|id| {
            let value = rng.i64(range.clone());
            self.cluster.member(id).machine.set(control, value).map(|()| value)
        });
        Ok(format!("{:?}", values.collect::<Result<Vec<_>, _>>()?))
    }

    async fn break_disk(&mut self, id: MemberId, control: Control, errno: Errno) -> Result<Injected> {
        let member = self.cluster.member(id);
        member.machine.set(control, errno as i64)?;
        let status = member.exit().await?;
        let has_failed = status.code().is_some_and(|code| code != 0);
        ensure!(has_failed, "coordinator {id} met {errno} and ended with {status}: {}", member.last_words());
        Ok(injected(format!("{id}"), BRIEF_MS))
    }

    /// Slows the disks first, or there would seldom be an unsynced write to lose.
    async fn cut_power(&mut self, ids: &[MemberId], rng: &mut Rng) -> Result<Injected> {
        for &id in ids {
            self.cluster.member(id).machine.set(Control::SyncDelayMs, rng.i64(5..40))?;
        }
        pause(rng.u64(50..150)).await;
        let lost = self.cluster.cut_power(ids, rng)?;
        Ok(injected(format!("{ids:?} lost {lost} writes"), BRIEF_MS))
    }

    /// Makes `id` forget its last `forgotten_ms`. The others first get all that it has acknowledged: a loss
    /// of acknowledged changes is the subject of [`crate::put_back`].
    async fn put_back(&mut self, id: MemberId, forgotten_ms: u64) -> Result<()> {
        let member = self.cluster.member(id);
        member.kill()?;
        member.machine.copy_disk()?;
        member.start()?;
        self.caught_up(id).await?;
        pause(forgotten_ms).await;
        self.cluster.kill(&[id])?;
        self.admin.write().await?;
        for other in self.cluster.ids().into_iter().filter(|&other| other != id) {
            self.caught_up(other).await?;
        }
        let member = self.cluster.member(id);
        member.machine.put_disk_back()?;
        member.start()?;
        self.caught_up(id).await
    }

    /// Returns once it has caught up: until then, another fault could leave no quorum.
    pub async fn wipe(&mut self, id: MemberId) -> Result<()> {
        let member = self.cluster.member(id);
        member.kill()?;
        member.machine.wipe()?;
        member.start()?;
        self.caught_up(id).await
    }
}
