//! The algorithm of PyTorch's DataParallel on candle: on every forward the weights are broadcast,
//! the model is rebuilt and a thread starts for each device; outputs, the loss, the gradients' sum
//! and candle's AdamW are on the primary.

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{AdamW, Optimizer, VarBuilder};

use crate::collectives::{Hook, Rooted, move_to};
use crate::method::{Method, adamw};
use crate::workload::{Net, Workload};

pub struct TorchDp {
    workload: Workload,
    devices: Vec<Device>,
    model: Net,
    vars: Vec<(String, Var)>,
    optimizer: AdamW,
    collectives: Rooted,
    batch: (Tensor, Tensor),
}

fn on_threads<T: Send>(count: usize, work: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|rank| scope.spawn(move || work(rank))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a replica panicked")).collect()
    })
}

fn pack(tensors: impl Iterator<Item = Tensor>) -> Result<Tensor> {
    Tensor::cat(&tensors.map(|tensor| tensor.detach().flatten_all()).collect::<Result<Vec<_>>>()?, 0)
}

impl TorchDp {
    pub fn new(workload: Workload, devices: &[Device], batch: (Tensor, Tensor)) -> Result<Self> {
        let (model, map) = workload.fresh(&devices[0])?;
        let vars = map.data().lock().unwrap().clone().into_iter().collect();
        Ok(Self {
            workload,
            devices: devices.to_vec(),
            model,
            vars,
            optimizer: adamw(&map)?,
            collectives: Rooted::new(devices)?,
            batch,
        })
    }

    fn step(&mut self) -> Result<()> {
        let Self { workload, devices, model, vars, batch: (x, y), .. } = &*self;
        let own = || vars.iter().map(|(_, var)| var.as_tensor().clone());
        let unpack = |packed: &Tensor| {
            let mut end = 0;
            let view = |var: Tensor| {
                end += var.elem_count();
                packed.narrow(0, end - var.elem_count(), var.elem_count())?.reshape(var.shape())
            };
            own().map(view).collect::<Result<Vec<_>>>()
        };
        // This upload makes the host wait, which costs this method least here.
        let y = y.to_device(&devices[0])?;
        let inputs = devices
            .iter()
            .enumerate()
            .map(|(rank, device)| workload.shard(x, rank)?.to_device(device))
            .collect::<Result<Vec<_>>>()?;
        let packed = self.collectives.broadcast(pack(own())?)?;
        let replicas = on_threads(devices.len(), |rank| {
            if rank == 0 {
                return Ok((model.forward(&inputs[0])?, own().collect()));
            }
            let weights = unpack(&packed[rank])?
                .iter()
                .map(|view| Ok(Var::from_tensor(view)?.into_inner()))
                .collect::<Result<Vec<_>>>()?;
            let named: HashMap<_, _> = vars.iter().map(|(name, _)| name.clone()).zip(weights.clone()).collect();
            Ok((
                workload.build(VarBuilder::from_tensors(named, DType::F32, &devices[rank]))?.forward(&inputs[rank])?,
                weights,
            ))
        })?;
        drop(packed);

        let outputs = replicas.iter().map(|(output, _)| move_to(output, &devices[0])).collect::<Result<Vec<_>>>()?;
        let output = Var::from_tensor(&Tensor::cat(&outputs, workload.dim)?)?;
        let gradient = self
            .workload
            .layers
            .loss(&output, &y)?
            .backward()?
            .remove(&output)
            .expect("the loss depends on the output")
            .detach();
        let shard =
            |(rank, device)| move_to(&gradient.narrow(workload.dim, rank * workload.rows, workload.rows)?, device);
        let seeds = devices.iter().enumerate().map(shard).collect::<Result<Vec<_>>>()?;
        let gradients = on_threads(devices.len(), |rank| {
            let (output, weights) = &replicas[rank];
            let seed = seeds[rank].clone();
            let mut store = output.apply_op1(Hook(move |_: &Tensor| Ok(Some(seed.clone()))))?.backward()?;
            pack(weights.iter().filter_map(|weight| store.remove(weight)))
        })?;

        let mut store = GradStore::default();
        for (var, gradient) in own().zip(unpack(&self.collectives.reduce(&gradients)?)?) {
            store.insert(&var, gradient);
        }
        self.optimizer.step(&store)
    }
}

impl Method for TorchDp {
    fn run(&mut self, steps: usize) -> anyhow::Result<()> {
        Ok((0..steps).try_for_each(|_| self.step())?)
    }

    fn synchronize(&mut self) -> anyhow::Result<()> {
        Ok(self.devices.iter().try_for_each(Device::synchronize)?)
    }
}
