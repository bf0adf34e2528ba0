//! An operation with any number of inputs and outputs, where candle's have at most three and one.
//!
//! ```text
//! three inputs -> token -> with two more -> .. -> head -> each output
//! ```
//! A token is one value that nothing reads. It only orders backward, and the gradients go around it. The head runs
//! the operation's backward, and is itself the output if there is only one.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use candle_core::{DType, Result, Tensor};
use parking_lot::Mutex;

use super::attach;

type Gradients = Vec<Option<Tensor>>;

/// Gradients on their way around the tokens, for each thread that is running a backward.
#[derive(Default)]
struct Pending(Mutex<HashMap<(ThreadId, usize), Tensor>>);

impl Pending {
    fn put(&self, place: usize, gradient: Tensor) {
        self.0.lock().insert((thread::current().id(), place), gradient);
    }

    fn take(&self, place: usize) -> Option<Tensor> {
        self.0.lock().remove(&(thread::current().id(), place))
    }
}

/// A node's parent: the input at this place, or a token.
type Parent = (Option<usize>, Tensor);

/// `value` as a function of up to three `parents`. Its backward calls `first` with its gradient, and then hands each
/// input its own.
fn node(
    name: &'static str,
    value: Tensor,
    parents: &[Parent],
    of_inputs: &Arc<Pending>,
    first: impl Fn(&Tensor) -> Result<()> + Send + Sync + 'static,
) -> Result<Tensor> {
    let places: Vec<Option<usize>> = parents.iter().map(|(place, _)| *place).collect();
    let of_inputs = of_inputs.clone();
    let tensors: [&Tensor; 3] = std::array::from_fn(|index| &parents[index.min(parents.len() - 1)].1);
    attach(name, value, tensors, move |parents, _, gradient| {
        first(gradient)?;
        Ok(std::array::from_fn(|index| {
            places.get(index)?.map_or(Some(parents[index].detach()), |place| of_inputs.take(place))
        }))
    })
}

/// `values` as functions of `inputs`, with the memory rule of [`attach`]. `backward` is told which inputs need a
/// gradient, and gets that of each value that has one. Backward comes to the first input last.
pub(crate) fn attach_many(
    name: &'static str,
    mut values: Vec<Tensor>,
    inputs: &[Option<&Tensor>],
    backward: impl Fn(&[bool], Gradients) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    let needs: Vec<bool> = inputs.iter().map(|input| input.is_some_and(Tensor::track_op)).collect();
    if !needs.contains(&true) {
        return Ok(values);
    }
    let device = values[0].device().clone();
    let token = || runtime::empty(1, DType::F32, &device);
    let of_inputs = Arc::new(Pending::default());
    let mut parents: Vec<Parent> = Vec::new();
    for (place, input) in inputs.iter().enumerate().filter_map(|(place, input)| Some((place, (*input)?))) {
        if needs[place] && parents.len() == 3 {
            parents = vec![(None, node(name, token()?, &parents, &of_inputs, |_| Ok(()))?)];
        }
        parents.extend(needs[place].then(|| (Some(place), input.clone())));
    }
    let pending = of_inputs.clone();
    let run = move |of_values: Gradients| {
        let needed = backward(&needs, of_values)?.into_iter().enumerate().filter(|(place, _)| needs[*place]);
        needed.for_each(|(place, gradient)| gradient.into_iter().for_each(|gradient| pending.put(place, gradient)));
        Ok(())
    };
    if values.len() == 1 {
        return Ok(vec![node(name, values.remove(0), &parents, &of_inputs, move |gradient| {
            run(vec![Some(gradient.clone())])
        })?]);
    }
    let count = values.len();
    let of_values = Arc::new(Pending::default());
    let arrived = of_values.clone();
    let head = node(name, token()?, &parents, &of_inputs, move |_| {
        run((0..count).map(|place| arrived.take(place)).collect())
    })?;
    let output = |(place, value): (usize, Tensor)| {
        let of_values = of_values.clone();
        node(name, value, &[(None, head.clone())], &of_inputs, move |gradient| {
            of_values.put(place, gradient.clone());
            Ok(())
        })
    };
    values.into_iter().enumerate().map(output).collect()
}
