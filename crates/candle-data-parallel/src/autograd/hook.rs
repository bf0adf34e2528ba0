//! Gradient hooks, and falling back to plain variables where a closure needs those.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{DType, Device, Tensor, TensorId};
use runtime::{variable, warn};

use super::Origin;
use super::node::{Like, node};
use super::pass::deliver;
use crate::error::{Error, Result, invalid};
use crate::group::replica;

/// Whether a model's replicas run on plain variables in place of hooks.
///
/// A hook lets its gradient travel during backward, but it is no variable: a closure's own `backward` finds no
/// gradient for it, and `Var::from_tensor` copies it. So the first closure that does either is stopped and
/// run again, and the replicas keep to variables from then on.
#[derive(Default)]
pub(crate) struct HookSwitch {
    is_off: AtomicBool,
    /// Whether the replicas cannot be built again, around variables.
    is_stuck: AtomicBool,
    has_warned: AtomicBool,
}

impl HookSwitch {
    pub fn stuck() -> Arc<Self> {
        Arc::new(Self { is_stuck: true.into(), ..Self::default() })
    }

    pub fn set_stuck(&self) {
        self.is_stuck.store(true, Ordering::SeqCst);
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck.load(Ordering::SeqCst)
    }

    pub fn is_off(&self) -> bool {
        self.is_off.load(Ordering::SeqCst)
    }

    /// Returns whether that was possible.
    pub fn turn_off(&self) -> bool {
        self.is_off.fetch_or(!self.is_stuck(), Ordering::SeqCst);
        !self.is_stuck()
    }

    /// The error that stops a closure which ran on hooks and needs variables.
    pub fn restart() -> Error {
        Error::Invalid("this closure needs its weights as variables, and is about to run again with them".into())
    }

    /// Runs `work`, and again if it failed because it turned the hooks off. A run that fails must change nothing.
    pub fn retrying<T>(&self, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        let was_off = self.is_off();
        match work() {
            Err(_) if !was_off && self.is_off() => work(),
            outcome => outcome,
        }
    }

    fn on_backward_in_closure(&self) -> Result<()> {
        if self.turn_off() {
            return Err(Self::restart());
        }
        if !self.has_warned.swap(true, Ordering::SeqCst) {
            warn(
                "a closure called `backward`, which finds no gradient for this replica's weights or inputs. For those, \
                 use `DataParallel`, and with a `Built` model run the closure once before any `for_each_mut`",
            );
        }
        Ok(())
    }
}

/// A tensor, for the caller to fill, that hands its gradient to the running pass as soon as that is whole.
/// One that stands for a variable has a `switch`.
///
/// candle tracks only what depends on a variable, so the hook hangs on an empty one, its *stub*. The stub's id
/// is returned too: by that, a walk of the graph recognises the hook.
pub(crate) fn gradient_hook(
    like: Like<'_>,
    origin: Option<Origin>,
    switch: Option<Arc<HookSwitch>>,
) -> Result<(Tensor, TensorId)> {
    let stub = variable(0, DType::U8, like.2)?;
    let id = stub.id();
    let registration = origin.map(|origin| origin.register(id, None));
    let hook = node(&stub, like, move |_, gradient| {
        let _lives_with_the_hook = &registration;
        if COLLECTED.with_borrow_mut(|all| all.as_mut().map(|all| all.insert(id, gradient.clone())).is_some()) {
            return Ok(None);
        }
        match deliver(id, gradient) {
            Some(outcome) => outcome?,
            None if replica().is_some() => switch.iter().try_for_each(|switch| switch.on_backward_in_closure())?,
            None => invalid!(
                "`backward` was called on one replica's tensor: return it, or `gather` it, and call `backward` on the result"
            ),
        }
        Ok(None)
    })?;
    Ok((hook, id))
}

thread_local! {
    static COLLECTED: RefCell<Option<HashMap<TensorId, Tensor>>> = const { RefCell::new(None) };
}

/// Runs a backward within a backward, which must not panic. Its hooks get only a part of their gradients, so
/// those are returned, by stub, and not handed to the running pass.
pub(super) fn collecting<T>(backward: impl FnOnce() -> T) -> (T, HashMap<TensorId, Tensor>) {
    let outer = COLLECTED.replace(Some(HashMap::new()));
    let outcome = backward();
    (outcome, COLLECTED.replace(outer).unwrap_or_default())
}

pub(super) fn is_stub(variable: &Tensor) -> bool {
    variable.is_variable() && variable.dims() == [0] && variable.dtype() == DType::U8
}

/// A variable that stands for nothing, and only makes backward visit a node.
pub(super) fn placeholder(device: &Device) -> Result<Tensor> {
    Ok(variable((0, 0), DType::U8, device)?)
}

pub(super) fn is_placeholder(variable: &Tensor) -> bool {
    variable.dims() == [0, 0] && variable.dtype() == DType::U8
}
