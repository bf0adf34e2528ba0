//! Tells a wrong gradient from the errors of finite differences: rounding, curvature and kinks.

use candle_core::{DType, Device, Tensor};
use layers::replay::mix;

use crate::error::{Result, invalid};

/// The relative error of a slope that still counts as a match.
const TOLERANCE: f64 = 0.01;
/// Steps start at this part of the weights' size, and each is a third of the last.
const FIRST_STEP: f64 = 0.1;
const STEPS: i32 = 9;
/// So small that only rounding bends the loss.
const TINY_STEP: f64 = 1e-6;
const RANDOM_DIRECTIONS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Finding {
    Matches,
    /// No gradient, and rightly so.
    Unused,
    /// No gradient, although the loss changes.
    Cut,
    /// The slopes along one direction.
    Differs {
        backward: f64,
        measured: f64,
    },
    /// The differences do not settle.
    Unclear,
}

/// Runs the model with other values of one variable.
#[derive(Clone, Copy)]
pub(super) struct Trials<'a> {
    pub loss_at: &'a dyn Fn(&Tensor) -> Result<f64>,
    pub gradient_at: &'a dyn Fn(&Tensor) -> Result<Option<Tensor>>,
}

pub(super) struct Judge {
    loss: f64,
    /// How far two runs on the same weights differ.
    jitter: f64,
    /// The largest rounding error of the loss so far.
    noise: f64,
    directions_drawn: u64,
}

/// One variable, on the host in f64.
struct Variable<'a> {
    values: Tensor,
    dtype: DType,
    gradient: Tensor,
    size: f64,
    trials: Trials<'a>,
}

impl Variable<'_> {
    fn moved(&self, direction: &Tensor, step: f64) -> Result<Tensor> {
        Ok((&self.values + (direction * step)?)?.to_dtype(self.dtype)?)
    }

    /// The mean of backward's slopes a step to the right and a step to the left.
    fn slope_around(&self, direction: &Tensor, step: f64) -> Result<f64> {
        let slope = |step: f64| match (self.trials.gradient_at)(&self.moved(direction, step)?)? {
            Some(gradient) => total(&(gradient.to_dtype(DType::F64)? * direction)?),
            None => Ok(0.0),
        };
        Ok((slope(step)? + slope(-step)?) / 2.0)
    }
}

/// Slopes from one central difference.
#[derive(Clone, Copy)]
struct Slopes {
    backward: f64,
    measured: f64,
    /// Half the difference between the slopes to the right and to the left.
    bend: f64,
}

fn total(tensor: &Tensor) -> Result<f64> {
    Ok(tensor.sum_all()?.to_scalar()?)
}

fn root_mean_square(tensor: &Tensor) -> Result<f64> {
    Ok((total(&tensor.sqr()?)? / tensor.elem_count() as f64).sqrt())
}

impl Judge {
    /// Takes the loss of two runs, and its type.
    pub fn new(loss: f64, again: f64, dtype: DType) -> Result<Self> {
        let jitter = (loss - again).abs();
        if !loss.is_finite() {
            invalid!(
                "the loss is {loss}, so `check_gradients` has nothing to measure: pass rows on which it is finite"
            );
        } else if jitter > 1e-5 * loss.abs() {
            invalid!(
                "the loss is {loss} and then {again} on the same weights: for `check_gradients`, turn off noise and \
                 candle-nn's own dropout"
            );
        }
        let epsilon = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        Ok(Self { loss, jitter, noise: jitter.max(epsilon * loss.abs()), directions_drawn: 0 })
    }

    pub fn examine(&mut self, values: &Tensor, gradient: Option<&Tensor>, trials: Trials<'_>) -> Result<Finding> {
        let wide = values.to_dtype(DType::F64)?;
        let variable = Variable {
            dtype: values.dtype(),
            gradient: gradient.map_or_else(|| wide.zeros_like(), |gradient| gradient.to_dtype(DType::F64))?,
            // Weights that start at zero need a step too.
            size: root_mean_square(&wide)?.max(0.01),
            values: wide,
            trials,
        };
        let mut directions = (0..RANDOM_DIRECTIONS).map(|_| self.random_signs(values)).collect::<Result<Vec<_>>>()?;
        if gradient.is_none() {
            let step = 3.0 * FIRST_STEP * variable.size;
            let Slopes { measured, bend, .. } = self.slopes(&variable, &directions[0], step)?;
            let is_flat = (measured.abs() + bend) * step <= 4.0 * self.jitter;
            return Ok(if is_flat { Finding::Unused } else { Finding::Cut });
        }
        let tiny = TINY_STEP * variable.size;
        let rounding = self.slopes(&variable, &directions[0], tiny)?;
        self.noise = self.noise.max(2.0 * rounding.bend * tiny);
        if !rounding.backward.is_finite() {
            return Ok(Finding::Differs { backward: f64::NAN, measured: rounding.measured });
        }
        // Along the gradient, a wrong size shows best. A missing part may be orthogonal to it.
        let largest: f64 = variable.gradient.abs()?.max_all()?.to_scalar()?;
        if largest > 0.0 {
            directions.insert(0, (&variable.gradient / largest)?);
        }
        let mut finding = Finding::Matches;
        for direction in &directions {
            match self.along(&variable, direction)? {
                Finding::Matches => {}
                Finding::Unclear => finding = Finding::Unclear,
                wrong => return Ok(wrong),
            }
        }
        Ok(finding)
    }

    fn random_signs(&mut self, like: &Tensor) -> Result<Tensor> {
        self.directions_drawn += 1;
        let key = mix(self.directions_drawn);
        let signs = (0..like.elem_count() as u64).map(|index| if mix(key ^ index) & 1 == 0 { 1f64 } else { -1.0 });
        Ok(Tensor::from_iter(signs, &Device::Cpu)?.reshape(like.shape())?)
    }

    fn slopes(&self, variable: &Variable<'_>, direction: &Tensor, step: f64) -> Result<Slopes> {
        let right = variable.moved(direction, step)?;
        let left = variable.moved(direction, -step)?;
        let rise = (variable.trials.loss_at)(&right)? - self.loss;
        let fall = self.loss - (variable.trials.loss_at)(&left)?;
        // The weights were rounded, so take the way that they really went.
        let way = (right.to_dtype(DType::F64)? - left.to_dtype(DType::F64)?)?;
        Ok(Slopes {
            backward: total(&(way * &variable.gradient)?)? / (2.0 * step),
            measured: (rise + fall) / (2.0 * step),
            bend: (rise - fall).abs() / (2.0 * step),
        })
    }

    /// Shrinks the step until the slopes match, or rounding would hide their gap. A gradient is wrong if by then
    /// the measured slope has settled elsewhere.
    fn along(&self, variable: &Variable<'_>, direction: &Tensor) -> Result<Finding> {
        let usual_slope = total(&variable.gradient.sqr()?)?.sqrt() * root_mean_square(direction)?;
        let mut settled = None;
        let mut last: Option<Slopes> = None;
        for step in (0..STEPS).map(|index| FIRST_STEP * variable.size / 3f64.powi(index)) {
            let noise = 2.0 * self.noise / step;
            if last.is_some_and(|last| 4.0 * noise > (last.measured - last.backward).abs()) {
                break;
            }
            let slopes @ Slopes { backward, measured, .. } = self.slopes(variable, direction, step)?;
            let gap = (measured - backward).abs();
            if gap <= TOLERANCE * backward.abs().max(usual_slope) + noise {
                return Ok(Finding::Matches);
            }
            let has_settled = last.is_some_and(|last| 4.0 * (measured - last.measured).abs() < gap);
            settled = has_settled.then_some((step, slopes));
            last = Some(slopes);
        }
        let Some((step, Slopes { backward, measured, .. })) = settled else { return Ok(Finding::Unclear) };
        // At a kink, such as ReLU's at 0, backward takes one side and the difference both.
        let is_at_kink = 4.0 * (variable.slope_around(direction, step)? - measured).abs() < (backward - measured).abs();
        Ok(if is_at_kink { Finding::Unclear } else { Finding::Differs { backward, measured } })
    }
}
