//! Which of the caller's tensors a replica's leaf stands for.
//!
//! candle does not show a node's operation, so leaves are looked up here by their id.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use candle_core::{Tensor, TensorId};
use parking_lot::Mutex;
use runtime::{Route, bind, transfer};

use crate::axis::Axis;
use crate::error::Result;

/// A tensor of the caller's graph that was handed to replicas: in rows, or whole.
pub(crate) struct Input {
    pub source: Tensor,
    pub axis: Option<Axis>,
}

#[derive(Clone)]
pub(crate) enum Origin {
    Part {
        input: Arc<Input>,
        rows: Range<usize>,
    },
    /// A variable whose gradient nobody can ask for.
    Untrained,
    /// A variable of replicas that have been dropped.
    Dropped,
}

/// candle does not tell when the last graph lets go of a variable, so only this many dropped ones are remembered.
const MOST_DROPPED: usize = 4096;

#[derive(Default)]
struct Table {
    origins: HashMap<TensorId, Origin>,
    /// The entries that have outlived their registration, oldest first.
    dropped: VecDeque<TensorId>,
}

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);

/// An entry of the table, which lasts as long as this does.
pub(crate) struct Registration {
    id: TensorId,
    /// What to leave behind for a leaf that graphs can keep alive without this.
    afterwards: Option<Origin>,
}

impl Origin {
    pub fn whole(source: &Tensor) -> Self {
        Self::Part { input: Arc::new(Input { source: source.clone(), axis: None }), rows: 0..0 }
    }

    /// The caller's tensor that gets the leaf's gradient.
    pub fn source(&self) -> Option<&Tensor> {
        if let Self::Part { input, .. } = self { Some(&input.source) } else { None }
    }

    pub fn register(self, id: TensorId, afterwards: Option<Origin>) -> Registration {
        TABLE.lock().origins.insert(id, self);
        Registration { id, afterwards }
    }

    pub fn of(id: TensorId) -> Option<Self> {
        TABLE.lock().origins.get(&id).cloned()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut table = TABLE.lock();
        let old = table.origins.remove(&self.id);
        if let Some(origin) = self.afterwards.take() {
            table.origins.insert(self.id, origin);
            table.dropped.push_back(self.id);
            if table.dropped.len() > MOST_DROPPED
                && let Some(oldest) = table.dropped.pop_front()
            {
                table.origins.remove(&oldest);
            }
        }
        // The old entry may hold a graph, whose hooks have entries of their own.
        drop(table);
        drop(old);
    }
}

impl Input {
    /// The gradient of the source from those of its parts, given by their first rows.
    pub(super) fn assemble<'a>(
        &self,
        parts: impl Iterator<Item = (usize, &'a Tensor)>,
        route: Route,
    ) -> Result<Tensor> {
        let device = self.source.device();
        let _context = bind(device);
        let mut sums: BTreeMap<usize, Tensor> = BTreeMap::new();
        for (start, part) in parts {
            let part = transfer(part, device, route)?;
            let sum = sums.get(&start).map_or(Ok(part.clone()), |earlier| earlier + part)?;
            sums.insert(start, sum);
        }
        let Some(axis) = self.axis else { return Ok(sums.remove(&0).map_or_else(|| self.source.zeros_like(), Ok)?) };
        let whole = self.source.zeros_like()?;
        axis.paste(&whole, sums.iter().map(|(start, part)| (*start, part)), route)?;
        Ok(whole)
    }
}
