//! DDP's algorithm on candle: a thread for each device, gradients all-reduced in buckets during
//! backward, and candle's AdamW on every device.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{Optimizer, VarBuilder};

use crate::collectives::{AllReduce, Hook, Meeting};
use crate::method::{MAX_NORM, Method, adamw};
use crate::workload::Workload;

const BUCKET_ELEMENTS: usize = (25 << 20) / 4;
/// Buckets are padded to rows of this length, so that a norm is not one long, one-block sum.
const ROW: usize = 1024;

struct Reducer {
    all_reduce: AllReduce,
    /// Each variable's bucket and offset.
    places: Vec<(usize, usize)>,
    /// Each bucket, with the variable whose gradient completes it.
    buckets: Vec<(Tensor, usize)>,
}

thread_local! {
    static REDUCER: RefCell<Option<Reducer>> = const { RefCell::new(None) };
    /// The order in which gradients came before there were buckets.
    static ORDER: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

fn on_gradient(index: usize, gradient: &Tensor) -> Result<Option<Tensor>> {
    REDUCER.with_borrow(|reducer| {
        let Some(Reducer { all_reduce, places, buckets }) = reducer else {
            ORDER.with_borrow_mut(|order| order.push(index));
            return Ok(None);
        };
        let (bucket, last) = &buckets[places[index].0];
        let offset = places[index].1;
        bucket.slice_set(&gradient.flatten_all()?, 0, offset)?;
        if *last == index {
            all_reduce.start(bucket)?;
        }
        Ok(None)
    })
}

/// Buckets in the order of a first backward, as DDP rebuilds them.
fn make_reducer(all_reduce: AllReduce, vars: &[Var]) -> Result<Reducer> {
    let mut places = vec![(0, 0); vars.len()];
    let mut buckets = Vec::new();
    let mut len = 0;
    let order = ORDER.take();
    for &index in &order {
        places[index] = (buckets.len(), len);
        len += vars[index].elem_count();
        if len >= BUCKET_ELEMENTS || Some(&index) == order.last() {
            buckets.push((
                Tensor::zeros(std::mem::take(&mut len).next_multiple_of(ROW), DType::F32, vars[index].device())?,
                index,
            ));
        }
    }
    Ok(Reducer { all_reduce, places, buckets })
}

fn gradients(Reducer { all_reduce, places, buckets }: &Reducer, vars: &[Var], clips: bool) -> Result<GradStore> {
    all_reduce.finish()?;
    let mut buckets: Vec<Tensor> = buckets.iter().map(|(bucket, _)| bucket.clone()).collect();
    if clips {
        let squares = buckets.iter().map(|bucket| bucket.reshape(((), ROW))?.sqr()?.sum(1)?.sum_all());
        let norm = Tensor::stack(&squares.collect::<Result<Vec<_>>>()?, 0)?.sum_all()?.sqrt()?;
        let scale = ((norm + 1e-6)?.recip()? * MAX_NORM)?.minimum(1.0)?;
        buckets = buckets.iter().map(|bucket| bucket.broadcast_mul(&scale)).collect::<Result<_>>()?;
    }
    let mut store = GradStore::default();
    for (var, &(bucket, offset)) in vars.iter().zip(places) {
        store.insert(var, buckets[bucket].narrow(0, offset, var.elem_count())?.reshape(var.shape())?);
    }
    Ok(store)
}

struct Rank {
    rank: usize,
    ranks: usize,
    device: Device,
    batch: (Tensor, Tensor),
    meeting: Arc<Meeting>,
    /// A number of steps to take, or 0 to wait for the device.
    orders: mpsc::Receiver<usize>,
    done: mpsc::Sender<Result<()>>,
}

impl Rank {
    fn serve(&self, workload: Workload, clips: bool) -> Result<()> {
        let (_, map) = workload.fresh(&self.device)?;
        let mut named: Vec<(String, Var)> = map.data().lock().unwrap().clone().into_iter().collect();
        named.sort_by(|a, b| a.0.cmp(&b.0));
        let (names, vars): (Vec<_>, Vec<_>) = named.into_iter().unzip();
        // candle has no hook on a variable, so the model runs on hooked copies.
        let hook =
            |(index, var): (usize, &Var)| var.apply_op1(Hook(move |gradient: &Tensor| on_gradient(index, gradient)));
        let hooked = vars.iter().enumerate().map(hook).collect::<Result<Vec<_>>>()?;
        let tensors: HashMap<_, _> = names.into_iter().zip(hooked.clone()).collect();
        let model = workload.build(VarBuilder::from_tensors(tensors, DType::F32, &self.device))?;
        let mut optimizer = adamw(&map)?;
        let backward = || {
            let x = self.batch.0.to_device(&self.device)?;
            let y = self.batch.1.to_device(&self.device)?;
            (model.loss(&x, &y)? / self.ranks as f64)?.backward().map(drop)
        };
        backward()?;
        REDUCER.set(Some(make_reducer(
            AllReduce::new(self.meeting.clone(), self.rank, self.ranks, &self.device)?,
            &vars,
        )?));
        for steps in &self.orders {
            for _ in 0..steps {
                backward()?;
                optimizer.step(&REDUCER.with_borrow(|reducer| gradients(reducer.as_ref().unwrap(), &vars, clips))?)?;
                hooked.iter().zip(&vars).try_for_each(|(copy, var)| copy.slice_set(var, 0, 0))?;
            }
            let _ = self.done.send(if steps == 0 { self.device.synchronize() } else { Ok(()) });
        }
        REDUCER.take();
        Ok(())
    }
}

pub struct Ddp {
    orders: Vec<mpsc::Sender<usize>>,
    done: mpsc::Receiver<Result<()>>,
    threads: Vec<JoinHandle<()>>,
}

impl Ddp {
    pub fn new(workload: Workload, devices: &[Device], (x, y): &(Tensor, Tensor), clips: bool) -> Result<Self> {
        let meeting = Meeting::new(devices)?;
        let (report, done) = mpsc::channel();
        let mut ddp = Self { orders: Vec::new(), done, threads: Vec::new() };
        for (rank, device) in devices.iter().cloned().enumerate() {
            let (sender, orders) = mpsc::channel();
            let batch = (workload.shard(x, rank)?, workload.shard(y, rank)?);
            let rank = Rank {
                rank,
                ranks: devices.len(),
                device,
                batch,
                meeting: meeting.clone(),
                orders,
                done: report.clone(),
            };
            // Each rank gets its share of the cores, as `torchrun` arranges.
            let cores = (candle_core::utils::get_num_threads() / devices.len()).max(1);
            let pool = rayon::ThreadPoolBuilder::new()
                .num_threads(cores)
                .stack_size(64 << 20)
                .build()
                .map_err(candle_core::Error::wrap)?;
            ddp.orders.push(sender);
            ddp.threads.push(std::thread::spawn(move || {
                pool.install(move || drop(rank.serve(workload, clips).map_err(|error| rank.done.send(Err(error)))))
            }));
        }
        Ok(ddp)
    }

    fn order(&mut self, steps: usize) -> anyhow::Result<()> {
        self.orders.iter().for_each(|orders| _ = orders.send(steps));
        for _ in 0..self.orders.len() {
            // After a failure the other threads may wait for ever, so they are left behind.
            self.done.recv()?.inspect_err(|_| self.threads.clear())?;
        }
        Ok(())
    }
}

impl Method for Ddp {
    fn run(&mut self, steps: usize) -> anyhow::Result<()> {
        self.order(steps)
    }

    fn synchronize(&mut self) -> anyhow::Result<()> {
        self.order(0)
    }
}

impl Drop for Ddp {
    fn drop(&mut self) {
        self.orders.clear();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
