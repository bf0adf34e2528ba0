//! A recurrent layer over a whole sequence, as one operation.
//!
//! The input's share of the gates is one product for all steps, and so is each weight's gradient. What is left for a
//! step is one product and one kernel, each way.

use candle_core::{Result, Tensor};
use runtime::{empty, matmul};

use super::{cpu, cuda};
use crate::graph::attach_many;
use crate::kernel::{arithmetic_dtype, as_rows, dispatch, empty_like, packed};
use crate::product::{column_sums, product};

/// The kind of a layer, by its number of gates.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cell {
    Gru = 3,
    Lstm = 4,
}

/// One step's tensors in forward. Each has a row for each of the batch.
pub(super) struct Step<'a> {
    pub cell: Cell,
    /// The input's share of the gates.
    pub from_input: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    /// `4 * hidden` wide. It has the state's share of the gates, and gets what backward needs: an LSTM's gates, or a
    /// GRU's and then the state's share of its last.
    pub gates: &'a Tensor,
    /// An LSTM's cell, or a GRU's state, in the arithmetic type: before the step, and after it.
    pub memories: [&'a Tensor; 2],
    pub output: &'a Tensor,
}

/// One step's tensors in backward.
pub(super) struct StepBack<'a> {
    pub cell: Cell,
    pub gates: &'a Tensor,
    pub memories: [&'a Tensor; 2],
    pub of_output: Option<&'a Tensor>,
    pub of_cell: Option<&'a Tensor>,
    /// `[gates, batch, hidden]` in the arithmetic type: what each gate of the next step adds to the output's gradient.
    pub from_next: &'a Tensor,
    /// In the arithmetic type. It has the gradient of the memory after the step, and gets that of the one before.
    pub of_memory: &'a Tensor,
    pub of_input_share: &'a Tensor,
    /// A GRU's. For an LSTM it is the same as the input's.
    pub of_state_share: Option<&'a Tensor>,
}

/// Which results are tensors of their own, since taking a part of one costs a gradient of its full size.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Results {
    /// All outputs as one tensor, and then the last state.
    Whole,
    /// The state after each step.
    EachStep,
}

/// `from_input` is `[steps, batch, gates * hidden]`, with at least one step. `state` is the output, followed for an
/// LSTM by the cell, and so is each state of the results.
pub(super) fn run(
    cell: Cell,
    from_input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    state: &[Tensor],
    results: Results,
) -> Result<Vec<Tensor>> {
    let (steps, batch, _) = from_input.dims3()?;
    let hidden = weight.dim(1)?;
    let dtype = weight.dtype();
    let wide = arithmetic_dtype(dtype);
    let device = weight.device();
    let trace = Trace {
        cell,
        weight: packed(weight)?,
        gates: empty((steps, batch, 4 * hidden), dtype, device)?,
        outputs: empty((steps + 1, batch, hidden), dtype, device)?,
        memories: empty((steps + 1, batch, hidden), wide, device)?,
    };
    trace.outputs.slice_set(&packed(&state[0])?.unsqueeze(0)?, 0, 0)?;
    trace.memories.slice_set(&packed(&state[state.len() - 1])?.to_dtype(wide)?.unsqueeze(0)?, 0, 0)?;
    trace.forward(&packed(from_input)?, bias.map(packed).transpose()?.as_ref())?;

    // The steps after which the state is a result.
    let kept = if results == Results::Whole { steps - 1..steps } else { 0..steps };
    let mut values = Vec::new();
    if results == Results::Whole {
        values.push(trace.outputs.narrow(0, 1, steps)?.force_contiguous()?);
    }
    for step in kept.clone() {
        for all in &[&trace.outputs, &trace.memories][..state.len()] {
            let after = all.get(step + 1)?;
            values.push(if after.dtype() == dtype { after.force_contiguous()? } else { after.to_dtype(dtype)? });
        }
    }
    let parts = state.len();
    let inputs = [Some(from_input), Some(&state[0]), state.get(1), Some(weight), bias];
    attach_many("recurrent", values, &inputs, move |needs, mut gradients| {
        let mut of_states = vec![[None, None]; steps];
        if let Some(of_all) = (results == Results::Whole).then(|| gradients.remove(0)).flatten() {
            (0..steps).try_for_each(|step| of_all.get(step).map(|of_output| of_states[step][0] = Some(of_output)))?;
        }
        for (place, gradient) in gradients.into_iter().enumerate() {
            let total = &mut of_states[kept.start + place / parts][place % parts];
            *total = match (total.take(), gradient) {
                (Some(one), Some(other)) => Some((one + other)?),
                (one, other) => one.or(other),
            };
        }
        trace.backward(&of_states, needs)
    })
}

/// What forward leaves for backward.
struct Trace {
    cell: Cell,
    weight: Tensor,
    gates: Tensor,
    /// These two start with the first state.
    outputs: Tensor,
    memories: Tensor,
}

impl Trace {
    fn forward(&self, from_input: &Tensor, bias: Option<&Tensor>) -> Result<()> {
        let transposed = self.weight.t()?;
        for step in 0..self.gates.dim(0)? {
            let gates = &self.gates.get(step)?;
            matmul(&gates.narrow(1, 0, self.weight.dim(0)?)?, &self.outputs.get(step)?, &transposed, 1.0, false)?;
            let memories = [&self.memories.get(step)?, &self.memories.get(step + 1)?];
            let output = &self.outputs.get(step + 1)?;
            dispatch!(
                gates,
                forward(Step { cell: self.cell, from_input: &from_input.get(step)?, bias, gates, memories, output })
            )?;
        }
        Ok(())
    }

    /// The gradients of the input's share, the first output, the first cell, the weight and the bias.
    fn backward(&self, of_states: &[[Option<Tensor>; 2]], needs: &[bool]) -> Result<Vec<Option<Tensor>>> {
        let (steps, batch, _) = self.gates.dims3()?;
        let (width, hidden) = self.weight.dims2()?;
        let count = self.cell as usize;
        let dtype = self.weight.dtype();
        let device = self.weight.device();
        let of_input_share = empty((steps, batch, width), dtype, device)?;
        let of_state_share = if self.cell == Cell::Gru { empty_like(&of_input_share)? } else { of_input_share.clone() };
        let from_next = Tensor::zeros((count, batch, hidden), self.memories.dtype(), device)?;
        let of_memory = Tensor::zeros((batch, hidden), self.memories.dtype(), device)?;
        // A product for each gate keeps more of a GPU busy than one with so few rows and columns.
        let weight_by_gate = self.weight.reshape((count, hidden, hidden))?;
        for (step, [of_output, of_cell]) in of_states.iter().enumerate().rev() {
            let of_share = of_state_share.get(step)?;
            let back = StepBack {
                cell: self.cell,
                gates: &self.gates.get(step)?,
                memories: [&self.memories.get(step)?, &self.memories.get(step + 1)?],
                of_output: of_output.as_ref(),
                of_cell: of_cell.as_ref(),
                from_next: &from_next,
                of_memory: &of_memory,
                of_input_share: &of_input_share.get(step)?,
                of_state_share: (self.cell == Cell::Gru).then_some(&of_share),
            };
            dispatch!(self.weight, backward(back))?;
            if step > 0 || needs[1] {
                matmul(
                    &from_next,
                    &of_share.reshape((batch, count, hidden))?.transpose(0, 1)?,
                    &weight_by_gate,
                    1.0,
                    false,
                )?;
            }
        }
        let of_first = || {
            let through_gates = from_next.sum(0)?;
            if self.cell == Cell::Gru { (through_gates + &of_memory)? } else { through_gates }.to_dtype(dtype)
        };
        let of_shares = as_rows(&of_state_share)?;
        let of_weight = || product(&of_shares.t()?, &as_rows(&self.outputs.narrow(0, 0, steps)?)?);
        Ok(vec![
            Some(of_input_share),
            needs[1].then(of_first).transpose()?,
            needs[2].then(|| of_memory.to_dtype(dtype)).transpose()?,
            needs[3].then(of_weight).transpose()?,
            needs[4].then(|| column_sums(&of_shares)).transpose()?,
        ])
    }
}
