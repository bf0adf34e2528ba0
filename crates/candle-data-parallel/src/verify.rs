//! Compares a closure in parallel with the same closure on one device.

use std::collections::BTreeMap;
use std::fmt;

use candle_core::{DType, Device, Tensor};
use layers::replay::mix;
use runtime::{Route, bind, transfer};

use crate::data_parallel::call;
use crate::error::{Error, Result, contain, invalid};
use crate::gather::{Joined, Record};
use crate::mode::Mode;
use crate::replicate::{LastingReplicas, Parameters};
use crate::scatter::measure;
use crate::split::Split;
use crate::unreached::{CUT_GRAPH_ADVICE, first_names};
use crate::{DataParallel, Gather, Replicate, Scatter, Transport};

/// Other dimensions are tried up to this one.
const LAST_DIM: usize = 4;

/// The likely reason why a closure gives another result in parallel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// Two runs on one device differ too.
    Randomness,
    /// The results match when the batch is split along this dimension.
    WrongDim(usize),
    /// The values are right, and in the wrong places.
    RowOrder,
    /// A row's result depends on other rows.
    MixesRows,
    /// Only buffers differ: the way they are merged does not suit how forward writes them.
    Buffers,
}

/// What [`DataParallel::verify`](crate::DataParallel::verify) found. `Display` names what differs.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_data_parallel::{Cause, DataParallel, devices};
///
/// let dp = DataParallel::new((), devices::cpu(2), 0)?;
/// let x = Tensor::new(&[1f32, 2., 4., 8.], &Device::Cpu)?;
/// assert!(dp.verify(&x, |_, x| x.sqr())?.is_match());
/// assert_eq!(dp.verify(&x, |_, x| x.broadcast_sub(&x.mean_all()?))?.cause(), Some(Cause::MixesRows));
/// # Ok::<(), candle_data_parallel::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Verdict {
    cause: Option<Cause>,
    differences: Vec<String>,
    without_gradient: Vec<String>,
}

impl Verdict {
    /// Whether outputs, gradients and buffers are those of one device, up to rounding.
    pub fn is_match(&self) -> bool {
        self.cause.is_none()
    }

    /// The variables that got no gradient, even on one device. They do not count against a match.
    pub fn without_gradient(&self) -> &[String] {
        &self.without_gradient
    }

    /// Why the results differ.
    pub fn cause(&self) -> Option<Cause> {
        self.cause
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_LINES: usize = 8;
        match self.cause {
            None => write!(f, "outputs, gradients and buffers match those of one device"),
            Some(Cause::Randomness) => write!(
                f,
                "the closure is random: two runs on one device differ; turn off dropout and noise to verify it"
            ),
            Some(Cause::WrongDim(dim)) => {
                write!(f, "wrong `dim`: the results match when the batch is split with `dim` = {dim}")
            }
            Some(Cause::RowOrder) => write!(
                f,
                "wrong row order: the values are right but misplaced; return time-major `[steps * batch, ..]` as `Merged`"
            ),
            Some(Cause::MixesRows) => write!(
                f,
                "the closure mixes rows, and sees only its shard's: return the rows and mix them outside, use `SyncBatchNorm` \
                 for batch norm, or give a mean its true count with `Weighted`"
            ),
            Some(Cause::Buffers) => write!(
                f,
                "buffers end up different: they become the replicas' mean, unless marked `#[replicate(buffer = \"sum\")]`, \
                 `\"max\"` or `\"min\"`"
            ),
        }?;
        self.differences.iter().take(MOST_LINES).try_for_each(|line| write!(f, "\n  {line}"))?;
        if let more @ 1.. = self.differences.len().saturating_sub(MOST_LINES) {
            write!(f, "\n  and {more} more")?;
        }
        match self.without_gradient.as_slice() {
            [] => Ok(()),
            names => write!(
                f,
                "\n{} of the model's variables got no gradient: {}. If that is not intended, note that {CUT_GRAPH_ADVICE}",
                names.len(),
                first_names(names)
            ),
        }
    }
}

/// A tensor on the host.
#[derive(Clone)]
struct Values {
    shape: Vec<usize>,
    /// The coarsest type that went into the values.
    dtype: DType,
    values: Vec<f64>,
}

/// Outputs by path, and gradients and buffers by name.
struct Observed {
    outputs: BTreeMap<String, Values>,
    gradients: BTreeMap<String, Values>,
    buffers: BTreeMap<String, Values>,
}

impl Values {
    fn of(tensor: &Tensor, has_half_precision: bool) -> Result<Self> {
        let dtype = if has_half_precision && tensor.dtype().is_float() { DType::BF16 } else { tensor.dtype() };
        let values = transfer(tensor, &Device::Cpu, Route::Direct)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?;
        Ok(Self { shape: tensor.dims().to_vec(), dtype, values })
    }

    fn largest(&self) -> f64 {
        self.values.iter().filter(|value| value.is_finite()).fold(0.0, |largest, value| value.abs().max(largest))
    }

    /// The largest difference, if it is more than rounding on values of at least the size `floor`.
    fn gap(&self, other: &Self, floor: f64) -> Option<f64> {
        let tolerance = match self.dtype {
            DType::F64 => 1e-9,
            DType::F32 => 1e-4,
            dtype if dtype.is_int() => 0.0,
            _ => 4e-2,
        };
        let gap = |(a, b): (&f64, &f64)| match (a - b).abs() {
            _ if a == b || (a.is_nan() && b.is_nan()) => 0.0,
            gap if gap.is_nan() => f64::INFINITY,
            gap => gap,
        };
        let gap = self.values.iter().zip(&other.values).map(gap).fold(0.0, f64::max);
        (gap > tolerance * self.largest().max(floor)).then_some(gap)
    }

    fn sorted(&self) -> Self {
        let mut sorted = self.clone();
        sorted.values.sort_by(f64::total_cmp);
        sorted
    }
}

fn compare(one: &BTreeMap<String, Values>, many: &BTreeMap<String, Values>, floor: f64) -> Vec<String> {
    let differs = |(name, one): (&String, &Values)| match many.get(name) {
        None => Some(format!("{name} exists only on one device")),
        Some(many) if many.shape != one.shape => {
            Some(format!("{name} has shape {:?}, and {:?} on one device", many.shape, one.shape))
        }
        Some(many) => one
            .gap(many, floor)
            .map(|gap| format!("{name} differs by up to {gap:.2e}, where values reach {:.2e}", one.largest())),
    };
    let extra =
        many.keys().filter(|name| !one.contains_key(*name)).map(|name| format!("{name} exists only in parallel"));
    one.iter().filter_map(differs).chain(extra).collect()
}

impl Observed {
    fn differences(&self, other: &Self) -> Vec<String> {
        // A gradient that is zero on paper is all rounding noise, on the scale of the others.
        let floor = self.gradients.values().map(Values::largest).fold(0.0, f64::max) / 10.0;
        [
            compare(&self.outputs, &other.outputs, 0.0),
            compare(&self.gradients, &other.gradients, floor),
            self.buffer_differences(other),
        ]
        .concat()
    }

    fn buffer_differences(&self, other: &Self) -> Vec<String> {
        // A running mean that is zero on paper is rounding noise too.
        let floats = self.buffers.values().filter(|buffer| buffer.dtype.is_float());
        compare(&self.buffers, &other.buffers, (floats.map(Values::largest).fold(0.0, f64::max) / 10.0).min(1.0))
    }

    /// Whether some outputs differ, and only in the order of their values.
    fn is_reordered(&self, other: &Self) -> bool {
        let sorted =
            |observed: &Self| observed.outputs.iter().map(|(name, values)| (name.clone(), values.sorted())).collect();
        !compare(&self.outputs, &other.outputs, 0.0).is_empty()
            && compare(&sorted(self), &sorted(other), 0.0).is_empty()
    }
}

/// A fixed weight for each element of an output, so that an error in any of them reaches the gradients.
fn probe(output: &Tensor) -> Result<Tensor> {
    let weights = (0..output.elem_count() as u64).map(|index| 0.5 + (mix(index) >> 56) as f32 / 256.0);
    let weights = Tensor::from_iter(weights, &Device::Cpu)?.reshape(output.shape())?.to_dtype(output.dtype())?;
    Ok((output * transfer(&weights, output.device(), Route::Direct)?)?.sum_all()?.to_dtype(DType::F64)?)
}

fn gradient_of(variable: &str) -> String {
    format!("the gradient of `{variable}`")
}

fn observe(parameters: &Parameters, record: Record, reference: Option<&Observed>) -> Result<Observed> {
    let values_of = |tensor: &Tensor| Values::of(tensor, record.has_half_precision);
    let ids = parameters.ids();
    let mut outputs = BTreeMap::new();
    let mut gradients = BTreeMap::new();
    let mut terms = Vec::new();
    for (path, leaf) in record.leaves {
        let name = format!("`{path}`");
        let tensor = match leaf {
            Joined::Tensor(tensor) => tensor,
            Joined::Kept(kept) => {
                // Any dimension may hold a kept tensor's rows: take the one that gives the right shape.
                let shape =
                    reference.and_then(|reference| reference.outputs.get(&name)).map(|values| values.shape.as_slice());
                let mut joined = (0..kept.pieces[0].rank()).filter_map(|dim| kept.gather(dim).ok());
                joined.find(|whole| Some(whole.dims()) == shape).unwrap_or_else(|| kept.pieces[0].clone())
            }
        };
        if tensor.track_op() && tensor.dtype().is_float() && tensor.elem_count() > 0 {
            let term = probe(&tensor)?;
            terms.push(term);
        }
        outputs.insert(name, values_of(&tensor)?);
    }
    if !terms.is_empty() {
        let loss = Tensor::stack(&terms, 0)?;
        let found = autograd::backward(&loss)?;
        for variable in autograd::nodes([&loss], |_| true)?.into_iter().filter(|node| node.is_variable()) {
            let name = match ids.get(&variable.id()) {
                Some(&parameter) => gradient_of(&parameters.list[parameter].name),
                None => format!("the gradient of the input's variable {:?} ({:?})", variable.dims(), variable.id()),
            };
            gradients.extend(found.get(variable).map(values_of).transpose()?.map(|values| (name, values)));
        }
    }
    let buffer = |(buffer, values): &(Tensor, Tensor)| {
        // Merged values may come in a wider type than the buffer's, whose rounding is what counts.
        let values = runtime::to_dtype(values, buffer.dtype())?;
        Ok((format!("the buffer `{}`", parameters.list[ids[&buffer.id()]].name), values_of(&values)?))
    };
    Ok(Observed { outputs, gradients, buffers: record.buffers.iter().map(buffer).collect::<Result<_>>()? })
}

impl<M: Replicate> DataParallel<M> {
    /// Runs `f` on one device and in parallel, and compares outputs, gradients and buffers. If they differ,
    /// the verdict names the likely cause. Weights and buffers stay as they were. `Each` and `Items`
    /// outputs are not compared.
    pub fn verify<I: Scatter, O: Gather>(
        &self,
        input: I,
        f: impl Fn(&M, I::Shard) -> candle_core::Result<O> + Sync,
    ) -> Result<Verdict> {
        self.replicas.replication.parameters.refuse_sharded("`verify`", "try a small model with `from_builder`")?;
        let dim = self.dim();
        // One replica would hide every fault that this looks for, so use the device twice.
        let twice = match self.devices() {
            [only] => Some(LastingReplicas::new(self.module(), [only.clone(), only.clone()], dim, Transport::Auto)?),
            _ => None,
        };
        let replicas = twice.as_ref().unwrap_or(&self.replicas);
        let _context = bind(&self.devices()[0]);
        let shares_for = |mode, dim| {
            let splits = |shares: &Vec<f64>| {
                measure(&input, dim).is_ok_and(|batch| Split::new(batch.rows, shares, 1).0.len() > 1)
            };
            // Shares that leave every row on one replica would hide the faults too.
            let even = || vec![1.0; replicas.tracked.len()];
            if mode == Mode::Reference { vec![1.0] } else { Some(self.shares()).filter(splits).unwrap_or_else(even) }
        };
        if measure(&input, dim)?.rows == 1 {
            runtime::warn(
                "`verify` was given a single row, which cannot be split, so a match proves nothing: pass several",
            );
        }
        let run = |mode, dim, reference: Option<&Observed>| {
            let (_, record) =
                call(replicas, &input, dim, &shares_for(mode, dim), mode, |model, shard| f(&model.read(), shard))?;
            contain(|| observe(&replicas.replication.parameters, record, reference))
        };
        let reference = run(Mode::Reference, dim, None)?;
        if reference.outputs.is_empty() {
            invalid!(
                "`verify` has nothing to compare, since it cannot judge `Each` or `Items`: return a tensor, `Mean` or `Sum`"
            );
        }
        let names = replicas.replication.parameters.learning().map(|(_, variable)| variable.name.clone());
        let without_gradient = names.filter(|name| !reference.gradients.contains_key(&gradient_of(name))).collect();
        let between_runs = reference.differences(&run(Mode::Reference, dim, None)?);
        if !between_runs.is_empty() {
            return Ok(Verdict { cause: Some(Cause::Randomness), differences: between_runs, without_gradient });
        }
        let parallel = run(Mode::Trial, dim, Some(&reference));
        let differences = parallel
            .as_ref()
            .map_or_else(|error: &Error| vec![error.to_string()], |parallel| reference.differences(parallel));
        if differences.is_empty() {
            return Ok(Verdict { cause: None, differences, without_gradient });
        }
        // A dimension of one row would put the whole batch on one replica, and match for that reason.
        let matches = |&other: &usize| {
            let splits = other != dim && measure(&input, other).is_ok_and(|batch| batch.rows > 1);
            splits
                && run(Mode::Trial, other, Some(&reference))
                    .is_ok_and(|parallel| reference.differences(&parallel).is_empty())
        };
        let only_buffers =
            parallel.as_ref().is_ok_and(|parallel| reference.buffer_differences(parallel) == differences);
        let cause = match (0..=LAST_DIM).find(matches) {
            _ if only_buffers => Cause::Buffers,
            Some(other) => Cause::WrongDim(other),
            None if reference.is_reordered(&parallel?) => Cause::RowOrder,
            None => Cause::MixesRows,
        };
        Ok(Verdict { cause: Some(cause), differences, without_gradient })
    }
}
