//! The most recent records of each user, kept so that one user's flood pushes out only their own.

use imbl::{OrdMap, OrdSet, Vector};

use super::UserName;

/// How much a [`Retained`] keeps, in the sizes that its records were given.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub per_user: usize,
    /// Beyond this, the user who has the most loses their oldest record.
    pub total: usize,
}

/// A queue of records for each user. A clone costs the same at any size.
#[derive(Clone, Debug, PartialEq)]
pub struct Retained<T: Clone> {
    users: OrdMap<UserName, Records<T>>,
    by_size: OrdSet<(usize, UserName)>,
    total: usize,
}

#[derive(Clone, Debug, PartialEq)]
struct Records<T: Clone> {
    /// Each with its size, oldest first.
    queue: Vector<(T, usize)>,
    size: usize,
}

impl<T: Clone> Default for Retained<T> {
    fn default() -> Retained<T> {
        Retained { users: OrdMap::new(), by_size: OrdSet::new(), total: 0 }
    }
}

impl<T: Clone> Retained<T> {
    /// Adds `user`'s newest record. The caller then calls [`Retained::pop_excess`] until it gives `None`.
    pub fn push(&mut self, user: &UserName, record: T, size: usize) {
        let records =
            self.users.entry(user.clone()).or_insert_with(|| Records { queue: Vector::new(), size: 0 });
        self.by_size.remove(&(records.size, user.clone()));
        records.queue.push_back((record, size));
        records.size += size;
        self.total += size;
        self.by_size.insert((records.size, user.clone()));
    }

    /// Removes the next record that must go now that `user` has added one.
    pub fn pop_excess(&mut self, user: &UserName, capacity: Capacity) -> Option<T> {
        if self.users.get(user).is_some_and(|records| records.size > capacity.per_user) {
            return self.pop_oldest(user);
        }
        let (_, largest) = self.by_size.get_max().filter(|_| self.total > capacity.total)?.clone();
        self.pop_oldest(&largest)
    }

    pub fn pop_oldest(&mut self, user: &UserName) -> Option<T> {
        let records = self.users.get_mut(user)?;
        let (record, size) = records.queue.pop_front()?;
        self.by_size.remove(&(records.size, user.clone()));
        records.size -= size;
        self.total -= size;
        if records.queue.is_empty() {
            self.users.remove(user);
        } else {
            self.by_size.insert((records.size, user.clone()));
        }
        Some(record)
    }

    /// Removes those of `user`'s records that `is_removed` chooses.
    pub fn remove(&mut self, user: &UserName, is_removed: impl Fn(&T) -> bool) {
        let Some(records) = self.users.remove(user) else { return };
        self.by_size.remove(&(records.size, user.clone()));
        let queue: Vector<_> = records.queue.into_iter().filter(|(record, _)| !is_removed(record)).collect();
        let size = queue.iter().map(|(_, size)| size).sum();
        self.total = self.total - records.size + size;
        if !queue.is_empty() {
            self.by_size.insert((size, user.clone()));
            self.users.insert(user.clone(), Records { queue, size });
        }
    }

    /// All records by user, and each user's oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (&UserName, &T)> {
        self.users
            .iter()
            .flat_map(|(user, records)| records.queue.iter().map(move |(record, _)| (user, record)))
    }

    /// Those of `user`'s records that are greater than `last`. They must have been added in rising order.
    pub fn after<'a>(&'a self, user: &UserName, last: &T) -> impl Iterator<Item = &'a T> + use<'a, T>
    where
        T: Ord,
    {
        let rest = self.users.get(user).map(|Records { queue, .. }| {
            let found = queue.binary_search_by(|(record, _)| record.cmp(last));
            (found.map_or_else(|next| next, |at| at + 1)..queue.len()).map(|at| &queue[at].0)
        });
        rest.into_iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(retained: &mut Retained<u32>, user: &str, records: std::ops::Range<u32>, size: usize) {
        for record in records {
            retained.push(&user.into(), record, size);
            while retained.pop_excess(&user.into(), Capacity { per_user: 6, total: 10 }).is_some() {}
        }
    }

    fn kept(retained: &Retained<u32>, user: &str) -> Vec<u32> {
        retained.after(&user.into(), &0).copied().collect()
    }

    #[test]
    fn a_flood_pushes_out_its_own_records_and_a_full_store_those_of_whoever_has_most() {
        let mut retained = Retained::default();
        add(&mut retained, "ada", 1..3, 1);
        add(&mut retained, "bob", 10..100, 1);
        assert_eq!((kept(&retained, "ada"), kept(&retained, "bob")), (vec![1, 2], (94..100).collect()));

        add(&mut retained, "eve", 100..200, 2);
        assert_eq!(["ada", "bob", "eve"].map(|user| kept(&retained, user).len()), [2, 4, 2]);
        assert_eq!(retained.after(&"bob".into(), &97).copied().collect::<Vec<_>>(), [98, 99]);
    }
}
