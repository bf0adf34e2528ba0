//! Devices, models and comparisons for all tests.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::process::Command;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

pub use anyhow::Result;
use candle_core::backend::BackendStorage;
use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, Layout, Shape};
pub use candle_core::{DType, Device, Module, ModuleT, Tensor, Var};
pub use candle_data_parallel::*;
pub use candle_nn::{AdamW, Optimizer, ParamsAdamW, VarBuilder, VarMap};
pub use common::mlp::Mlp;
pub use common::{seeded, simulator};
use proptest::test_runner::{Config, RngSeed};

pub type Candle<T> = candle_core::Result<T>;

/// `n` devices, which repeat if the machine has fewer.
pub fn team(n: usize) -> Vec<Device> {
    let list = devices::parse(&std::env::var("TEST_DEVICES").unwrap_or("auto".into())).unwrap();
    list.into_iter().cycle().take(n).collect()
}

pub fn primary() -> Device {
    team(1).remove(0)
}

pub fn on_gpu() -> bool {
    primary().is_cuda()
}

pub fn index() -> usize {
    replica().unwrap().index()
}

pub fn tensor(values: impl candle_core::NdArray) -> Tensor {
    Tensor::new(values, &primary()).unwrap()
}

pub fn var(values: impl candle_core::NdArray) -> Var {
    Var::new(values, &primary()).unwrap()
}

pub fn random(seed: u64, shape: impl Into<Shape>) -> Tensor {
    seeded::normal(seed, shape).unwrap().to_device(&primary()).unwrap()
}

pub fn builder(dtype: DType) -> (VarBuilder<'static>, VarMap) {
    let vars = VarMap::new();
    (seeded::var_builder(&vars, 1, dtype, &primary()), vars)
}

/// The same 4-6-3 network every time.
pub fn mlp_on(devices: Vec<Device>) -> (DataParallel<Mlp>, VarMap) {
    let vars = VarMap::new();
    let model = Mlp::new(&[4, 6, 3], seeded::var_builder(&vars, 1, DType::F32, &devices[0])).unwrap();
    (DataParallel::new(model, devices, 0).unwrap(), vars)
}

pub fn mlp(n: usize) -> (DataParallel<Mlp>, VarMap) {
    mlp_on(team(n))
}

/// A wrapper without weights.
pub fn bare(n: usize, dim: usize) -> DataParallel<()> {
    DataParallel::new((), team(n), dim).unwrap()
}

/// A batch for [`mlp`], in host memory.
pub fn batch(seed: usize, rows: usize) -> Tensor {
    seeded::normal(seed as u64, (rows, 4)).unwrap()
}

pub fn mlp_loss(model: &Mlp, x: Tensor) -> Candle<Tensor> {
    (model.forward(&x)?.to_dtype(DType::F32)? - x.narrow(1, 0, 3)?)?.sqr()?.mean_all()
}

/// A large `eps` keeps Adam from turning the rounding of a tiny gradient into a full step.
pub fn adam() -> ParamsAdamW {
    ParamsAdamW { lr: 0.02, eps: 1e-4, weight_decay: 0.1, ..Default::default() }
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    let on_host = tensor.detach().to_device(&Device::Cpu).unwrap();
    on_host.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

pub fn scalar(tensor: &Tensor) -> f64 {
    assert_eq!(tensor.elem_count(), 1);
    values(tensor)[0]
}

pub type Named = BTreeMap<String, Vec<f64>>;

pub fn snapshot(vars: &VarMap) -> Named {
    vars.data().lock().unwrap().iter().map(|(name, var)| (name.clone(), values(var))).collect()
}

pub fn gradients(vars: &VarMap, store: &GradStore) -> Named {
    vars.data().lock().unwrap().iter().filter_map(|(name, var)| Some((name.clone(), values(store.get(var)?)))).collect()
}

fn largest(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

#[track_caller]
fn within(found: &[f64], expected: &[f64], limit: f64, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= limit, "{what}: found {found}, expected {expected}, allowed {limit:e}");
    }
}

/// Equal to within `tolerance` of the largest expected value.
#[track_caller]
pub fn close(found: &[f64], expected: &[f64], tolerance: f64) {
    within(found, expected, tolerance * largest(expected), "values");
}

#[track_caller]
pub fn close_tensors(found: &Tensor, expected: &Tensor, tolerance: f64) {
    assert_eq!((found.dims(), found.dtype()), (expected.dims(), expected.dtype()));
    close(&values(found), &values(expected), tolerance);
}

/// Each entry on its own scale; one that is zero on paper is noise on the scale of the rest.
#[track_caller]
pub fn close_named(found: &Named, expected: &Named, tolerance: f64) {
    assert!(
        !expected.is_empty() && found.keys().eq(expected.keys()),
        "{:?} against {:?}",
        found.keys(),
        expected.keys()
    );
    let floor = expected.values().map(|values| largest(values)).fold(0.0, f64::max) / 10.0;
    expected
        .iter()
        .for_each(|(name, values)| within(&found[name], values, tolerance * largest(values).max(floor), name));
}

#[track_caller]
pub fn fails<T, E: Display>(outcome: std::result::Result<T, E>, words: &[&str]) {
    let Err(error) = outcome else { panic!("expected an error that says {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

/// A loss that depends on each element of `output` in its own way.
pub fn probe(output: &Tensor) -> Candle<Tensor> {
    (output * seeded::normal(99, output.shape())?.to_dtype(output.dtype())?.to_device(output.device())?)?.sum_all()
}

/// A copy of `tensor` that calls `action` when backward passes it.
pub fn in_backward(tensor: &Tensor, action: impl Fn() -> Candle<()> + Send + Sync + 'static) -> Candle<Tensor> {
    with_backward(tensor, move |gradient| action().map(|()| Some(gradient.clone())))
}

/// A copy of `tensor` whose gradient goes through `backward`.
pub fn with_backward(
    tensor: &Tensor,
    backward: impl Fn(&Tensor) -> Candle<Option<Tensor>> + Send + Sync + 'static,
) -> Candle<Tensor> {
    // The op copies its whole storage, which only a variable is sure to fill.
    let compact = if tensor.is_variable() { tensor.clone() } else { tensor.force_contiguous()? };
    compact.apply_op1(Tap(backward))
}

/// An op that copies a tensor which fills its storage, and whose backward is `.0`.
pub struct Tap<F>(pub F);

impl<F: Fn(&Tensor) -> Candle<Option<Tensor>>> CustomOp1 for Tap<F> {
    fn name(&self) -> &'static str {
        "tap"
    }
    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Candle<(CpuStorage, Shape)> {
        Ok((storage.try_clone(layout)?, layout.shape().clone()))
    }
    fn cuda_fwd(&self, storage: &CudaStorage, layout: &Layout) -> Candle<(CudaStorage, Shape)> {
        Ok((storage.try_clone(layout)?, layout.shape().clone()))
    }
    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Candle<Option<Tensor>> {
        self.0(gradient)
    }
}

/// Lets threads through only when `count` are inside at once, and fails rather than hangs.
pub fn rendezvous(count: usize) -> impl Fn() -> Candle<()> + Clone + Send + Sync + 'static {
    let shared = Arc::new((Mutex::new(0), Condvar::new()));
    move || {
        let mut arrived = shared.0.lock().unwrap();
        *arrived += 1;
        shared.1.notify_all();
        let (_arrived, wait) =
            shared.1.wait_timeout_while(arrived, Duration::from_secs(60), |arrived| *arrived < count).unwrap();
        if wait.timed_out() { candle_core::bail!("the replicas did not overlap") } else { Ok(()) }
    }
}

/// What `tracing` has been told, at `level` and above.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }
    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Log {
    pub fn start(level: tracing::Level) -> (Self, tracing::subscriber::DefaultGuard) {
        let log = Self::default();
        let writer = log.clone();
        let spans = tracing_subscriber::fmt::format::FmtSpan::NEW;
        let subscriber = tracing_subscriber::fmt()
            .with_ansi(false)
            .with_max_level(level)
            .with_span_events(spans)
            .with_writer(move || writer.clone());
        (log, tracing::subscriber::set_default(subscriber.finish()))
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap()).into_owned()
    }
}

/// A command that runs the test that defines `body` in a new process, where [`case`] is `case`.
pub fn this_test(body: &impl Sized, case: &str) -> Command {
    let path = std::any::type_name_of_val(body);
    let name = path.split_once("::").unwrap().1.replace("::{{closure}}", "");
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &name, "--nocapture", "--include-ignored"]).env("TEST_CASE", case);
    command
}

pub fn case() -> Option<String> {
    std::env::var("TEST_CASE").ok()
}

/// Runs `body` in a process of its own for each case, which is a list of `NAME=value` settings.
pub fn isolated(cases: &[impl AsRef<str>], body: impl Fn() -> Result<()>) -> Result<()> {
    if case().is_some() {
        return body();
    }
    for case in cases.iter().map(AsRef::as_ref) {
        let output = this_test(&body, case)
            .envs(case.split_whitespace().filter_map(|setting| setting.split_once('=')))
            .output()?;
        let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && text.contains("1 passed"), "with `{case}`:\n{text}");
    }
    Ok(())
}

/// The sum of a simulator counter over the first `gpus`.
pub fn counted(name: &str, gpus: usize) -> f64 {
    (0..gpus).map(|gpu| simulator::counter(name, gpu).unwrap()).sum()
}

/// Trains with `call` and with the trainer on `devices`, and compares with plain candle.
pub fn assert_trains_like_one_device(devices: Vec<Device>, transport: Transport) -> Result<()> {
    let (alone, expected) = mlp_on(devices[..1].to_vec());
    let (model, found) = mlp_on(devices[..1].to_vec());
    let dp = DataParallel::with_transport(model.into_module(), devices.clone(), 0, transport)?;
    let mut reference = AdamW::new(expected.all_vars(), adam())?;
    let mut optimizer = AdamW::new(found.all_vars(), adam())?;
    for step in 0..2 {
        let x = batch(step, 2 * devices.len() + 1);
        reference.backward_step(&mlp_loss(alone.module(), x.to_device(&devices[0])?)?)?;
        optimizer.backward_step(&dp.call(&x, |m, x| Ok(Mean(mlp_loss(m, x)?)))?)?;
    }
    close_named(&snapshot(&found), &snapshot(&expected), 1e-5);
    let mut reference = AdamW::new(expected.all_vars(), adam())?;
    let mut trainer = dp.trainer().adamw(adam()).build()?;
    for step in 2..5 {
        let x = batch(step, 2 * devices.len() + 1).to_device(&devices[0])?;
        reference.backward_step(&mlp_loss(alone.module(), x.clone())?)?;
        trainer.step(&x, mlp_loss)?;
    }
    close_named(&snapshot(&found), &snapshot(&expected), 1e-5);
    Ok(())
}

/// A few cases, which are the same in every run.
pub fn quick() -> Config {
    Config { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
