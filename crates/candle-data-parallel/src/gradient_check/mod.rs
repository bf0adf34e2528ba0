//! Holds a model's gradients to finite differences.

mod difference;

use std::fmt;

use candle_core::{DType, Device, Tensor};
use layers::replay::{self, State};
use runtime::{Route, bind, copy_into, transfer};

use self::difference::{Finding, Judge, Trials};
use crate::data_parallel::call;
use crate::error::{Result, contain, invalid};
use crate::mode::Mode;
use crate::replicate::Parameter;
use crate::train::check_loss;
use crate::unreached::{CUT_GRAPH_ADVICE, first_names};
use crate::{DataParallel, Items, Loss, Replicate, Scatter, Weighted, replica};

/// What [`DataParallel::check_gradients`] found. `Display` gives the likely cause and the fix.
///
/// ```
/// use candle_core::{Device, Tensor, Var};
/// use candle_data_parallel::{DataParallel, devices};
///
/// let dp = DataParallel::new(Var::new(&[3f32], &Device::Cpu)?, devices::cpu(2), 0)?;
/// let x = Tensor::new(&[1f32, 2.], &Device::Cpu)?;
/// assert!(dp.check_gradients(&x, |w, x| x.broadcast_mul(&w.sqr()?)?.mean_all())?.is_match());
/// let half_cut = dp.check_gradients(&x, |w, x| x.broadcast_mul(&w.mul(&w.detach())?)?.mean_all())?;
/// assert_eq!(half_cut.wrong(), ["weight"]);
/// # Ok::<(), candle_data_parallel::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GradientCheck {
    findings: Vec<(String, Finding)>,
}

impl GradientCheck {
    /// Whether no variable's gradient is wrong.
    pub fn is_match(&self) -> bool {
        self.wrong().is_empty()
    }

    /// The variables whose gradient is wrong, or missing although the loss depends on them.
    pub fn wrong(&self) -> Vec<String> {
        self.names(|finding| matches!(finding, Finding::Cut | Finding::Differs { .. }))
    }

    fn names(&self, is_wanted: impl Fn(&Finding) -> bool) -> Vec<String> {
        self.findings.iter().filter(|(_, finding)| is_wanted(finding)).map(|(name, _)| name.clone()).collect()
    }
}

impl fmt::Display for GradientCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_LINES: usize = 8;
        let count = self.findings.len();
        match self.wrong().len() {
            0 => write!(f, "finite differences show no wrong gradient in {count} variables")?,
            wrong => write!(f, "{wrong} of {count} variables have a wrong gradient")?,
        }
        let differences = self.findings.iter().filter_map(|(name, finding)| match finding {
            Finding::Differs { backward, measured } => {
                Some(format!("`{name}`: backward gives a slope of {backward:.3e}, and the loss has {measured:.3e}"))
            }
            _ => None,
        });
        differences.take(MOST_LINES).try_for_each(|line| write!(f, "\n  {line}"))?;
        for (finding, label) in [
            (Finding::Cut, "no gradient, although the loss depends on them"),
            (Finding::Unused, "not used by this loss"),
            (Finding::Unclear, "the loss is too rough to judge"),
        ] {
            if let names @ [_, ..] = self.names(|other| *other == finding).as_slice() {
                write!(f, "\n  {label}: {}", first_names(names))?;
            }
        }
        if self.is_match() {
            return Ok(());
        }
        write!(
            f,
            "\nA `detach` on one path, or a custom op's wrong `bwd`, gives a wrong gradient. Note too that {CUT_GRAPH_ADVICE}"
        )
    }
}

fn on_host(tensor: &Tensor) -> Result<Tensor> {
    Ok(transfer(&tensor.detach(), &Device::Cpu, Route::Direct)?)
}

impl<M: Replicate> DataParallel<M> {
    /// Holds every variable's gradient to finite differences, along itself and along random directions. `f` gives
    /// a loss, as in a step, in f32 or f64. It finds errors from about 2% of a variable's gradient.
    ///
    /// That takes about ten forwards for each variable, so use a few rows. The weights move meanwhile, and end as
    /// they were; buffers do not change. `nn::Dropout` keeps one mask throughout.
    pub fn check_gradients<I: Scatter, L: Loss>(
        &self,
        input: I,
        f: impl Fn(&M, I::Shard) -> candle_core::Result<L> + Sync,
    ) -> Result<GradientCheck> {
        let replication = &self.replicas.replication;
        replication.parameters.refuse_sharded("`check_gradients`", "try a small model with `from_builder`")?;
        let _context = bind(&self.devices()[0]);
        let loss = || self.trial_loss(&input, &f);
        let value = || Ok(on_host(&loss()?)?.to_dtype(DType::F64)?.to_scalar::<f64>()?);
        let variables: Vec<_> = replication.parameters.learning().map(|(_, variable)| variable).collect();
        if variables.is_empty() {
            invalid!("`check_gradients` found no variable in the model: build it from a `VarMap`, or from `Var`s");
        }
        let gradients_of = |variables: &[&Parameter]| {
            let differentiate = || {
                let loss = loss()?;
                let found = autograd::backward(&loss)?;
                let gradients = variables.iter().map(|variable| found.get(&variable.source).map(on_host).transpose());
                Ok((loss.dtype(), gradients.collect::<Result<Vec<_>>>()?))
            };
            contain(differentiate)
        };
        let (dtype, gradients) = gradients_of(&variables)?;
        let mut judge = Judge::new(value()?, value()?, dtype)?;
        let mut findings = Vec::new();
        for (variable, gradient) in variables.into_iter().zip(gradients) {
            let original = on_host(&variable.source)?.force_contiguous()?;
            let set = |values: &Tensor| {
                let outcome = copy_into(&variable.source, values, Route::Direct);
                replication.mark_stale();
                Ok::<_, crate::Error>(outcome?)
            };
            let trials = Trials {
                loss_at: &|values| set(values).and_then(|()| value()),
                gradient_at: &|values| set(values).and_then(|()| Ok(gradients_of(&[variable])?.1.remove(0))),
            };
            let finding = judge.examine(&original, gradient.as_ref(), trials);
            set(&original)?;
            findings.push((variable.name.clone(), finding?));
        }
        Ok(GradientCheck { findings })
    }

    /// The whole batch's loss, with the same dropout every time.
    fn trial_loss<I: Scatter, L: Loss>(
        &self,
        input: &I,
        f: &(impl Fn(&M, I::Shard) -> candle_core::Result<L> + Sync),
    ) -> Result<Tensor> {
        let ((mean, are_sums), record) =
            call(&self.replicas, input, self.dim(), &self.shares(), Mode::Trial, |model, shard| {
                let rows = replica().map_or(0..1, |replica| replica.rows());
                let loss = replay::with_state(State::of_piece(0, rows.start), || f(&model.read(), shard))?;
                let (loss, weight) = loss.into_parts(rows.len());
                check_loss(&loss)?;
                Ok((Weighted(loss.reshape(())?, weight.unwrap_or(1.0)), Items(vec![weight.is_none()])))
            })?;
        if record.has_half_precision {
            invalid!("16-bit floats are too coarse for `check_gradients`: build the model in F32 for the check");
        }
        Ok(if are_sums.contains(&true) { (mean * are_sums.len() as f64)? } else { mean })
    }
}
