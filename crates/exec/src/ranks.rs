//! What `ROW_NUMBER`, `RANK` and `DENSE_RANK` mean, in terms of the groups of rows that tie in the sort order.

use tailrace_plan::over::Rank;

/// The position of a group of peers, the rows that tie in the sort order, among the rows of its key.
#[derive(Clone, Copy, Default)]
pub struct PeerGroup {
    /// The number of rows in earlier groups.
    pub rows_before: u64,
    /// The number of earlier groups.
    pub groups_before: u64,
}

impl PeerGroup {
    /// Returns the rank of the group's row number `offset`, counted from 0.
    #[inline]
    pub fn rank(self, rank: Rank, offset: usize) -> u64 {
        1 + match rank {
            Rank::Row => self.rows_before + offset as u64,
            Rank::Sparse => self.rows_before,
            Rank::Dense => self.groups_before,
        }
    }

    /// Returns the number of a key's rows whose rank is at most `limit`, given the size of each of its groups in order.
    #[inline]
    pub fn rows_within(sizes: impl Iterator<Item = usize>, rank: Rank, limit: u64) -> usize {
        let mut group = PeerGroup::default();
        for size in sizes {
            if group.rank(rank, 0) > limit {
                break;
            }
            group.advance(size);
        }
        (if rank == Rank::Row { group.rows_before.min(limit) } else { group.rows_before }) as usize
    }

    /// Moves on to the next group, given the number of rows in this one.
    #[inline]
    pub fn advance(&mut self, rows: usize) {
        self.rows_before += rows as u64;
        self.groups_before += 1;
    }
}
