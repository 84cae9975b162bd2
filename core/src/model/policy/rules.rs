//! A policy as it stands in one calendar state: windows and reservations applied, and the tree laid out.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::planted::Bug;
use crate::model::{
    CalendarState, Class, DEFAULT_QUEUE, Lease, Name, Node, Policy, Queue, Request, Sharing, Span, UserName,
    limits,
};

/// The priority that counts between users: see [`Rules::priorities`]. Only a greater one preempts.
pub type EffectivePriority = i64;

#[derive(Debug, PartialEq)]
pub struct Rules {
    queues: BTreeMap<Name, QueueNode>,
    classes: BTreeMap<Name, Class>,
    /// The classes whose priority the policy sets, in a table or in an open window.
    configured_classes: BTreeSet<Name>,
    /// Whether users may pass and preempt others by the priority that they ask for.
    priority_over_others: bool,
    /// The users for whom the policy says the opposite.
    priority_exceptions: BTreeSet<UserName>,
    /// The deepest queue that lists each user.
    homes: BTreeMap<UserName, Name>,
    /// For the members of groups.
    sharing: Sharing,
    reserves: Vec<Name>,
    any_model: Name,
    pub is_fair: bool,
    pub has_guarantees: bool,
    /// Some guarantee, limit or reserve names a model.
    pub counts_models: bool,
    pub has_queues_with_nodes: bool,
}

/// A queue, and its place in the tree.
#[derive(Debug, PartialEq)]
pub struct QueueNode {
    pub name: Name,
    pub queue: Queue,
    /// From the top of the tree down to itself.
    pub path: Vec<Name>,
    has_children: bool,
    /// Of the whole path.
    priority: EffectivePriority,
}

/// A request's priority, with those of its class and queues, split by whom it may pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Priorities {
    pub effective: EffectivePriority,
    /// Orders one user's requests of equal effective priority. It passes and preempts nobody else.
    pub own: EffectivePriority,
}

impl Default for Rules {
    fn default() -> Rules {
        Rules::new(&Policy::default(), &CalendarState::default())
    }
}

/// Cut short at an unknown parent or at the limit of depth, so that no policy can make it hang.
fn path_to(queues: &BTreeMap<Name, Queue>, name: &Name) -> Vec<Name> {
    let parent = |name: &Name| queues[name].parent.clone().filter(|parent| queues.contains_key(parent));
    let mut path: Vec<_> =
        std::iter::successors(Some(name.clone()), parent).take(limits::QUEUE_DEPTH).collect();
    path.reverse();
    path
}

impl Rules {
    pub fn new(policy: &Policy, calendar_state: &CalendarState) -> Rules {
        let sharing = &policy.sharing;
        let mut queues = sharing.queues.clone();
        queues.entry(DEFAULT_QUEUE.into()).or_default();
        let mut classes: BTreeMap<_, _> =
            Class::BUILT_IN.map(|name| (name.into(), Class::usual(name))).into();
        classes.extend(sharing.classes.clone());
        let mut configured_classes: BTreeSet<_> = sharing.classes.keys().cloned().collect();

        for window in calendar_state.windows.iter().filter_map(|name| sharing.windows.get(name)) {
            for (name, change) in &window.queues {
                let Some(queue) = queues.get_mut(name) else { continue };
                queue.priority = change.priority.unwrap_or(queue.priority);
                queue.weight = change.weight.unwrap_or(queue.weight);
                change.guarantee.iter().for_each(|quota| queue.guarantee.clone_from(quota));
                change.limit.iter().for_each(|quota| queue.limit.clone_from(quota));
            }
            for (name, &priority) in &window.classes {
                classes.entry(name.clone()).and_modify(|class| class.priority = priority);
                configured_classes.insert(name.clone());
            }
        }
        for reservation in
            calendar_state.reservations.iter().filter_map(|name| sharing.reservations.get(name))
        {
            let queue = reservation.queue.as_ref().filter(|name| queues.contains_key(*name));
            for name in queue.map(|name| path_to(&queues, name)).unwrap_or_default() {
                queues.entry(name).and_modify(|queue| queue.guarantee.add(&reservation.gpus));
            }
        }

        let parents: BTreeSet<_> = queues.values().filter_map(|queue| queue.parent.as_ref()).collect();
        let queue_node = |(name, queue): (&Name, &Queue)| {
            let path = path_to(&queues, name);
            let priority = path.iter().map(|above| EffectivePriority::from(queues[above].priority)).sum();
            (
                name.clone(),
                QueueNode {
                    name: name.clone(),
                    queue: queue.clone(),
                    path,
                    priority,
                    has_children: parents.contains(name),
                },
            )
        };
        let queue_nodes: BTreeMap<_, _> = queues.iter().map(queue_node).collect();
        let mut shallowest_first: Vec<_> = queue_nodes.values().rev().collect();
        shallowest_first.sort_by_key(|queue_node| queue_node.path.len());
        let homes = shallowest_first.iter().flat_map(|queue_node| {
            let members = &queue_node.queue.members;
            let users = sharing.groups_in(members).flatten().chain(members);
            users.map(|user| (user.clone(), queue_node.name.clone()))
        });
        let quotas = queues.values().flat_map(|queue| [&queue.guarantee, &queue.limit]);
        let mut entries =
            quotas.chain(classes.values().map(|class| &class.reserve)).flat_map(|it| it.entries());
        let priority_over_others = policy.priority_over_others == Some(true);
        let exceptions = policy
            .users
            .iter()
            .filter(|(_, limits)| limits.priority_over_others == Some(!priority_over_others));
        Rules {
            configured_classes,
            priority_over_others,
            priority_exceptions: exceptions.map(|(user, _)| user.clone()).collect(),
            counts_models: entries.any(move |(model, _)| model.is_some()),
            has_guarantees: queues.values().any(|queue| !queue.guarantee.is_empty()),
            is_fair: sharing.fair_share.unwrap_or(true),
            homes: homes.collect(),
            sharing: Sharing { groups: sharing.groups.clone(), ..Sharing::default() },
            has_queues_with_nodes: queues.values().any(|queue| queue.nodes.is_some()),
            queues: queue_nodes,
            reserves: classes
                .iter()
                .filter(|(_, it)| !it.reserve.is_empty())
                .map(|(name, _)| name.clone())
                .collect(),
            any_model: "".into(),
            classes: classes.clone(),
        }
    }

    pub fn queues(&self) -> impl Iterator<Item = &QueueNode> {
        self.queues.values()
    }

    pub fn queue(&self, name: &str) -> Option<&QueueNode> {
        self.queues.get(name)
    }

    /// The queues from the top of the tree down to `queue_node`.
    pub fn along<'a>(
        &'a self,
        queue_node: &'a QueueNode,
    ) -> impl DoubleEndedIterator<Item = &'a QueueNode> + Clone {
        queue_node.path.iter().map(|name| &self.queues[name])
    }

    /// The queue that was asked for, while it exists; else the user's own; else the default.
    pub fn queue_of(&self, user: &UserName, asked: Option<&Name>) -> &QueueNode {
        let named = asked.and_then(|name| self.queues.get(name));
        named.unwrap_or_else(|| &self.queues[self.homes.get(user).map_or(DEFAULT_QUEUE, |home| home)])
    }

    pub fn queue_node_of(&self, lease: &Lease) -> &QueueNode {
        self.queue_of(&lease.user, lease.request.queue.as_ref())
    }

    /// By the nearest list of members, at or above `queue_node`. So that neither is a way round a limit, a
    /// parent takes only those whom it lists, and the default queue only those whom no queue lists.
    pub fn is_member(&self, user: &UserName, queue_node: &QueueNode) -> bool {
        if queue_node.has_children && *queue_node.name != *DEFAULT_QUEUE {
            return self.sharing.lists(&queue_node.queue.members, user);
        }
        let listing = self.along(queue_node).rev().find(|above| !above.queue.members.is_empty());
        listing.map_or(*queue_node.name != *DEFAULT_QUEUE || !self.homes.contains_key(user), |above| {
            self.sharing.lists(&above.queue.members, user)
        })
    }

    /// Whether `queue_node`, or a queue above it, lists `user` among its admins.
    pub fn is_admin(&self, user: &UserName, queue_node: &QueueNode) -> bool {
        self.along(queue_node)
            .filter_map(|above| above.queue.admins.as_ref())
            .any(|admins| self.sharing.lists(admins, user))
    }

    /// The queue, at or above `queue_node`, whose list of nodes lacks `node`.
    pub fn queue_barring<'a>(&'a self, queue_node: &'a QueueNode, node: &Node) -> Option<&'a Name> {
        let lacks_it =
            |above: &&QueueNode| above.queue.nodes.as_ref().is_some_and(|nodes| !node.is_among(nodes));
        self.has_queues_with_nodes.then(|| self.along(queue_node).find(lacks_it))?.map(|above| &above.name)
    }

    /// The nearest queue, at or above that of `lease`, that has a list of nodes.
    pub fn nearest_with_nodes(&self, lease: &Lease) -> Option<&Name> {
        self.along(self.queue_node_of(lease))
            .rfind(|above| above.queue.nodes.is_some())
            .map(|above| &above.name)
    }

    /// The least `max_time` at or above `queue_node`, and the queue that sets it.
    pub fn max_time<'a>(&'a self, queue_node: &'a QueueNode) -> Option<(Span, &'a Name)> {
        self.along(queue_node).filter_map(|above| Some((above.queue.max_time?, &above.name))).min()
    }

    /// The nearest `default_time` at or above `queue_node`.
    pub fn default_time(&self, queue_node: &QueueNode) -> Option<Span> {
        self.along(queue_node).rev().find_map(|above| above.queue.default_time)
    }

    pub fn classes(&self) -> impl Iterator<Item = (&Name, &Class)> {
        self.classes.iter()
    }

    /// Work whose class has been removed has none.
    pub fn class_of(&self, request: &Request) -> Option<&Class> {
        self.classes.get(request.class.as_ref()?)
    }

    pub fn is_preemptible(&self, request: &Request) -> bool {
        self.class_of(request).is_none_or(|class| class.is_preemptible)
    }

    /// A priority counts against other users if the policy sets it, as for a queue, or if an admin or a
    /// user with `priority_over_others` asks for it. Anybody may choose a class that lowers their own.
    pub fn priorities(&self, user: &UserName, queue_node: &QueueNode, request: &Request) -> Priorities {
        let asked = EffectivePriority::from(request.priority);
        let of_class = EffectivePriority::from(self.class_of(request).map_or(0, |class| class.priority));
        let has_right = request.is_unprivileged.is_none()
            || Bug::PriorityForAll.is_planted()
            || self.priority_over_others != self.priority_exceptions.contains(user);
        let is_configured = request.class.as_ref().is_some_and(|name| self.configured_classes.contains(name));
        let own = match has_right {
            true => 0,
            false if is_configured || of_class < 0 => asked,
            false => asked + of_class,
        };
        Priorities { effective: queue_node.priority + asked + of_class - own, own }
    }

    /// The classes that have a reserve.
    pub fn reserves(&self) -> impl Iterator<Item = (&Name, &Class)> {
        self.reserves.iter().map(|name| (name, &self.classes[name]))
    }

    /// Stands for the model of GPUs that are not chosen yet. No quota names it.
    pub fn any_model(&self) -> &Name {
        &self.any_model
    }

    pub fn effective_priority_of(&self, lease: &Lease) -> EffectivePriority {
        self.priorities(&lease.user, self.queue_node_of(lease), &lease.request).effective
    }

    /// Among victims the lowest goes first: an idle lease, and then the lowest-priority.
    pub fn rank_as_victim(&self, lease: &Lease) -> EffectivePriority {
        if lease.is_idle() { EffectivePriority::MIN + 1 } else { self.effective_priority_of(lease) }
    }
}
