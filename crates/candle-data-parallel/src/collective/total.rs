//! A sum on the primary, whose last terms may still be on their way.
//!
//! The primary waits for each sum only when it needs it, so it can work on the early ones while
//! its link carries the late ones.

use candle_core::Tensor;
use runtime::{Event, Stream, bind};

use crate::error::Result;

pub struct Total {
    values: Tensor,
    /// Whether `values` holds a term, rather than only space.
    has_term: bool,
    /// Runs of the other ranks' sum: where each starts, its values, and when they have arrived.
    inbound: Vec<(usize, Tensor, Event)>,
}

/// A flat value, or none, for each item.
pub type Totals = Vec<Option<Total>>;

impl Total {
    /// Takes over the flat `term`: its memory may be overwritten.
    pub fn of(term: Tensor) -> Self {
        Self { values: term, has_term: true, inbound: Vec::new() }
    }

    /// One whose every element is yet to arrive, in `space`.
    pub(super) fn awaited_in(space: Tensor) -> Self {
        Self { values: space, has_term: false, inbound: Vec::new() }
    }

    pub(super) fn expect(&mut self, start: usize, run: Tensor, arrived: Event) {
        self.inbound.push((start, run, arrived));
    }

    /// The values, which later work on the main stream may use. The host does not wait.
    pub fn wait(mut self) -> Result<Tensor> {
        if !self.inbound.is_empty() {
            let _context = bind(self.values.device());
            let main = Stream::main(self.values.device())?;
            for (start, run, arrived) in &self.inbound {
                main.wait(arrived)?;
                let terms = [self.values.narrow(0, *start, run.elem_count())?, run.clone()];
                main.sum(&terms[0], &terms[usize::from(!self.has_term)..], 1.0)?;
            }
            self.inbound.clear();
        }
        Ok(self.values.clone())
    }
}

impl Drop for Total {
    /// Memory must not be freed while a copy is still filling it.
    fn drop(&mut self) {
        for (_, run, arrived) in self.inbound.drain(..) {
            let _context = bind(run.device());
            // Only a GPU that has died refuses, and it copies nothing more.
            drop(Stream::main(run.device()).and_then(|main| main.wait(&arrived)));
            drop(run);
        }
    }
}

/// Adds the ranks' terms for each of `items`, in rank order and in the first term's memory.
pub fn add_up(mut ranks: Vec<Totals>, items: usize) -> Result<Totals> {
    let total = |item: usize| {
        let mut terms: Vec<Total> = ranks.iter_mut().filter_map(|totals| totals.get_mut(item)?.take()).collect();
        if terms.len() < 2 {
            return Ok(terms.pop());
        }
        let terms = terms.into_iter().map(Total::wait).collect::<Result<Vec<_>>>()?;
        Stream::main(terms[0].device())?.sum(&terms[0], &terms, 1.0)?;
        Ok(terms.into_iter().next().map(Total::of))
    };
    (0..items).map(total).collect()
}
