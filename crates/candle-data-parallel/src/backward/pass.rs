//! One replica's backward, which hands over each gradient as soon as it is whole.

use std::collections::{BTreeSet, HashMap, HashSet};

use autograd::{Options, Visit, Walk};
use candle_core::{Tensor, TensorId};

use crate::collective::GradientOrder;
use crate::error::Result;
use crate::group::Communicator;

/// A root of a backward, with its gradient or with none.
pub(crate) type Seed = (Tensor, Option<Tensor>);

pub(crate) struct Pass {
    pub order: GradientOrder,
    communicator: Communicator,
    seeds: Vec<(Tensor, Tensor)>,
    walk: Walk,
    items: HashMap<TensorId, usize>,
    /// Items whose gradient is zeros in the shape of a variable.
    zeros: Vec<(usize, Tensor)>,
}

impl Pass {
    /// Plans a backward from `seeds`. A root without a gradient is left out: what only it reaches gets
    /// zeros, as on one device, whatever its values. `collectives` are the results of those that this replica's forward
    /// ran with the communicator's other members. `item_of` says where a variable's gradient goes, if anywhere.
    pub fn new(
        communicator: &Communicator,
        roots: Vec<Seed>,
        collectives: &[Tensor],
        mut item_of: impl FnMut(&Tensor) -> Result<Option<usize>>,
    ) -> Result<Self> {
        let mut seeds = Vec::new();
        let mut left_out = Vec::new();
        for (root, gradient) in roots {
            match gradient {
                Some(gradient) => seeds.push((root, gradient)),
                None => left_out.push(root),
            }
        }
        for result in reached_only_by_others(communicator, &seeds, collectives)? {
            seeds.push((result.clone(), result.zeros_like()?));
        }

        let results: HashSet<_> = collectives.iter().map(Tensor::id).collect();
        let mut variables = HashMap::new();
        let walk = Walk::new(seeds.iter().map(|(root, _)| root), |tensor| match tensor.is_variable() {
            true => match variables.entry(tensor.id()).or_insert(item_of(tensor)) {
                Ok(Some(_)) => Visit::Collect,
                _ => Visit::Ignore,
            },
            false if results.contains(&tensor.id()) => Visit::Run,
            false => Visit::Pass,
        })?;
        let mut zeros = Vec::new();
        // Newest first, which is near the order in which the other replicas get their gradients.
        for variable in autograd::nodes(&left_out, |_| true)?.into_iter().rev() {
            if variable.is_variable() && !variables.contains_key(&variable.id()) {
                zeros.extend(item_of(variable)?.map(|item| (item, variable.clone())));
            }
        }
        autograd::release(left_out);
        let mut items = HashMap::new();
        for (id, item) in variables {
            items.extend(item?.map(|item| (id, item)));
        }

        let mut order = GradientOrder { items: Vec::new(), collectives: (!results.is_empty()).then(Vec::new) };
        for (tensor, visit) in walk.stops() {
            match &mut order.collectives {
                Some(positions) if visit == Visit::Run => positions.push(order.items.len()),
                _ => order.items.push(items[&tensor.id()]),
            }
        }
        order.items.extend(zeros.iter().map(|(item, _)| item));
        Ok(Self { order, communicator: communicator.clone(), seeds, walk, items, zeros })
    }

    /// Calls `put` once for each item, in order, with its gradient: none if a custom op gave it none. Unless the
    /// gradients are to be `tracked`, each is contiguous and may be overwritten.
    pub fn run(self, is_tracked: bool, mut put: impl FnMut(usize, Option<Tensor>) -> Result<()>) -> Result<()> {
        for handed_over in self.walk.run(self.seeds, Options { is_tracked, context: Some(&self.communicator) })? {
            let (variable, gradient) = handed_over?;
            put(self.items[&variable.id()], gradient)?;
        }
        self.zeros.iter().try_for_each(|(item, variable)| put(*item, Some(variable.zeros_like()?)))
    }
}

/// The collectives that another replica's backward reaches, and this one's does not. Every replica must take part in
/// each, and does so in one order, because a walk takes the newest node first.
fn reached_only_by_others<'a>(
    communicator: &Communicator,
    seeds: &[(Tensor, Tensor)],
    collectives: &'a [Tensor],
) -> Result<Vec<&'a Tensor>> {
    if collectives.is_empty() {
        return Ok(Vec::new());
    }
    let nodes = autograd::nodes(seeds.iter().map(|(root, _)| root), |_| true)?;
    let nodes: HashSet<_> = nodes.into_iter().map(Tensor::id).collect();
    let own: Vec<usize> = (0..collectives.len()).filter(|&index| nodes.contains(&collectives[index].id())).collect();
    let all = communicator.exchange(("the backward of a collective or of `SyncBatchNorm`", usize::MAX), own)?;
    let all: BTreeSet<usize> = all.into_iter().flatten().collect();
    Ok(all
        .into_iter()
        .filter_map(|index| collectives.get(index))
        .filter(|result| !nodes.contains(&result.id()))
        .collect())
}
