//! A trainer's state as named tensors, which do not depend on how it is sharded.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use candle_core::{DType, Device, Shape, Tensor};
use layers::sharding::placeholder;
use runtime::{MAX_DEVICES, Route, Stream, copy_into, empty, transfer};
use serde_json::{Value, json};

use super::context::Setup;
use super::counts::MissedSteps;
use super::decision::Decision;
use super::shard::{Piece, fill_master};
use super::stored::{EXTRA, Progress, Saved, Snapshot, outer_weights_name, state_name};
use super::strategy::Strategy;
use super::streamed;
use crate::checkpoint::{Entry, Reader};
use crate::error::{Result, invalid};

/// The tensors of a trainer that a checkpoint holds. The devices must be idle.
pub(super) struct Contents<'a> {
    pub setup: &'a Setup,
    pub strategy: &'a dyn Strategy,
    /// Which of each shard's two decisions is the last step's.
    pub parity: usize,
}

impl Contents<'_> {
    /// Those that it holds as they are, under each of their names.
    fn named(&self) -> impl Iterator<Item = &(String, Tensor)> {
        self.setup.named.iter().chain(self.strategy.state())
    }

    /// The names of the rules in use, and if there are several, that of each trained variable by its name.
    fn rule_names(&self) -> (String, BTreeMap<&str, &str>) {
        let by_variable: BTreeMap<&str, &str> = self
            .setup
            .trained
            .iter()
            .enumerate()
            .map(|(index, one)| (one.name.as_str(), self.setup.rule(index).name()))
            .collect();
        let names: BTreeSet<&str> = by_variable.values().copied().collect();
        let by_variable = if names.len() > 1 { by_variable } else { BTreeMap::new() };
        (names.into_iter().collect::<Vec<_>>().join(" and "), by_variable)
    }

    /// The shape of a piece's tensor in a checkpoint, and whether the piece has only a part of that.
    fn stored_shape<'a>(&'a self, piece: &Piece, values: &'a Tensor) -> (&'a Shape, bool) {
        let is_like_variable = values.id() == piece.weights.id() || !self.setup.needs_whole(piece.trained);
        (if is_like_variable { self.setup.variable(piece.trained) } else { values }.shape(), is_like_variable)
    }

    /// Where a piece's tensor is within its `whole` in a checkpoint.
    fn place_of(&self, piece: &Piece, values: &Tensor, whole: &Tensor) -> Result<Tensor> {
        if self.stored_shape(piece, values).1 { piece.within(whole) } else { Ok(whole.clone()) }
    }

    /// Every shard's tensors that a checkpoint holds, each with its name there and its piece: those of the weights that
    /// `are_sharded`, or those of the others.
    fn stored(&self, are_sharded: bool) -> impl Iterator<Item = (String, &Piece, &Tensor)> {
        let shards = self.strategy.shards().iter().enumerate();
        let pieces = shards.flat_map(|(rank, shard)| shard.pieces.iter().map(move |piece| (rank, piece)));
        pieces.filter(move |(_, piece)| self.setup.sharded(piece.trained).is_some() == are_sharded).flat_map(
            |(rank, piece)| {
                let island = (self.strategy.islands() > 0).then_some(rank);
                let name = &self.setup.trained[piece.trained].name;
                let tensors = std::iter::once(&piece.weights).chain(&piece.state).enumerate();
                tensors
                    .skip(usize::from(island.is_none() && !self.setup.is_rounded(piece.trained)))
                    .map(move |(moment, tensor)| (state_name(island, moment, name), piece, tensor))
            },
        )
    }

    /// The shards' tensors and counts, in host memory. `shard_versions` are the parameters' versions when the shards last
    /// had their values.
    pub fn copy_shards(&self, progress: Progress, shard_versions: &[u64], route: Route) -> Result<Saved> {
        let versions = self.setup.replication.parameters.versions();
        let islands = self.strategy.islands();
        let mut tensors = HashMap::new();
        for (name, piece, values) in self.stored(false) {
            let parameter = self.setup.trained[piece.trained].parameter;
            let shape = self.stored_shape(piece, values).0;
            let whole = tensors.remove(&name).map_or_else(|| empty(shape, values.dtype(), &Device::Cpu), Ok)?;
            let place = self.place_of(piece, values, &whole)?;
            // After an outer step, an island copies the model's weights only when its next step starts.
            if islands > 0 && values.id() == piece.weights.id() && shard_versions[parameter] != versions[parameter] {
                copy_into(&place, &self.strategy.source(self.setup, piece.trained)?, route)?;
            } else {
                copy_into(&place, values, route)?;
            }
            tensors.insert(name, whole);
        }
        let mut applied = vec![0; islands.max(1)];
        let mut counts = vec![vec![0; self.setup.trained.len()]; islands.max(1)];
        for (rank, shard) in self.strategy.shards().iter().enumerate() {
            let island = if islands > 0 { rank } else { 0 };
            let decision = transfer(&shard.decisions[self.parity], &Device::Cpu, route)?;
            applied[island] = Decision::from_values(&decision.to_vec1()?).applied;
            for piece in &shard.pieces {
                counts[island][piece.trained] = applied[island] - shard.missed.lock().of(piece.trained)?;
            }
        }
        Ok(Saved { tensors, file: None, progress, applied, counts, inner_steps: 0, has_worked: Vec::new() })
    }

    /// The copied `shards` with everything else. If it `outlasts` the next step, it shares no memory with a model on the CPU.
    pub fn snapshot(
        &self,
        shards: Saved,
        extras: &HashMap<String, Tensor>,
        outlasts: bool,
        route: Route,
    ) -> Result<Snapshot> {
        let to_host = |tensor: &Tensor| transfer(tensor, &Device::Cpu, route);
        let Saved { tensors: state, progress, applied, counts, .. } = shards;
        let extras = extras.iter().map(|(name, tensor)| (format!("{EXTRA}{name}"), tensor.clone()));
        let mut tensors = BTreeMap::new();
        let own = |(name, tensor): (String, Tensor)| {
            Ok((name, if outlasts && tensor.device().is_cpu() { tensor.detach().force_contiguous()? } else { tensor }))
        };
        let shared = self.named().cloned().chain(extras).map(own).collect::<Result<Vec<_>>>()?;
        let entry = |(name, tensor): (String, Tensor)| {
            let sharded = streamed::weight_entry(self.setup, &tensor);
            Result::Ok((name, sharded.map_or_else(|| to_host(&tensor).map(Entry::whole), Ok)?))
        };
        let sharded_state = streamed::state_entries(self.setup, self.stored(true));
        for named in shared.into_iter().chain(state).map(entry).chain(sharded_state.into_iter().map(Ok)) {
            let (name, entry) = named?;
            if tensors.insert(name.clone(), entry).is_some() {
                invalid!("two tensors of the checkpoint would be called `{name}`: rename the variable or the extra")
            }
        }

        let names = self.setup.trained.iter().map(|trained| &trained.name);
        let counts: Vec<BTreeMap<_, _>> =
            counts.into_iter().map(|counts| names.clone().zip(counts).collect()).collect();
        let (optimizer, rules) = self.rule_names();
        let mut fields = progress.fields();
        fields.extend([
            ("optimizer", optimizer),
            ("applied", json!(applied).to_string()),
            ("counts", json!(counts).to_string()),
            ("islands", self.strategy.islands().to_string()),
        ]);
        fields.extend((!rules.is_empty()).then(|| ("rules", json!(rules).to_string())));
        fields.extend(self.strategy.fields());
        Ok(Snapshot { tensors, fields })
    }

    /// The type and shape of every tensor that a checkpoint of this trainer has, given its islands.
    fn expected(&self, islands: usize) -> BTreeMap<String, (DType, &[usize])> {
        let mut expected: BTreeMap<_, _> =
            self.named().map(|(name, tensor)| (name.clone(), (tensor.dtype(), tensor.dims()))).collect();
        let shards = &self.strategy.shards()[..if islands > 0 { 1 } else { self.strategy.shards().len() }];
        for piece in shards.iter().flat_map(|shard| &shard.pieces) {
            for island in (0..islands.max(1)).map(|island| (islands > 0).then_some(island)) {
                for (moment, values) in std::iter::once(&piece.weights)
                    .chain(&piece.state)
                    .enumerate()
                    .skip(usize::from(islands == 0 && !self.setup.is_rounded(piece.trained)))
                {
                    let name = state_name(island, moment, &self.setup.trained[piece.trained].name);
                    expected.insert(name, (values.dtype(), self.stored_shape(piece, values).0.dims()));
                }
            }
        }
        expected
    }

    /// For a file without `counts`: the tensors that it lacks or has in 16 bits, each with the one to make it from.
    fn migrations(&self, reader: &Reader, islands: usize) -> BTreeMap<String, String> {
        let mut sources = BTreeMap::new();
        if reader.has_field("counts") {
            return sources;
        }
        for trained in (0..self.setup.trained.len()).filter(|&trained| self.setup.is_rounded(trained)) {
            let name = &self.setup.trained[trained].name;
            sources
                .insert(if islands > 0 { outer_weights_name(name) } else { state_name(None, 0, name) }, name.clone());
            sources.extend((0..islands).map(|island| state_name(Some(island), 0, name)).map(|own| (own.clone(), own)));
        }
        let buffers = self.setup.averages.iter().flat_map(|average| &average.buffers);
        let followed: HashMap<_, _> = buffers.map(|(buffer, average)| (average.id(), buffer.id())).collect();
        let names: HashMap<_, _> = self.named().map(|(name, tensor)| (tensor.id(), name)).collect();
        for (name, average) in self.named().filter(|(name, _)| reader.describe(name).is_none()) {
            sources.extend(followed.get(&average.id()).map(|buffer| (name.clone(), names[buffer].clone())));
        }
        sources
    }

    /// Each trained variable's count of steps, for each of these counts of `applied` steps. In a file without `counts`,
    /// every variable that has had a gradient has taken them all.
    fn counts(&self, reader: &Reader, applied: &[usize], progress: &Progress) -> Result<Vec<Vec<usize>>> {
        if !reader.has_field("counts") {
            let was_used = progress.was_used(self.setup);
            return Ok(applied
                .iter()
                .map(|steps| was_used.iter().map(|&used| steps * usize::from(used)).collect())
                .collect());
        }
        let of_island = |counts: &Value, most: usize| {
            let count = |name: &str| usize::try_from(counts[name].as_u64()?).ok().filter(|&count| count <= most);
            self.setup.trained.iter().map(|trained| count(&trained.name)).collect::<Option<Vec<_>>>()
        };
        reader.json("counts", |all| {
            applied.iter().enumerate().map(|(island, &most)| of_island(&all[island], most)).collect()
        })
    }

    /// Refuses a checkpoint of another model or optimizer, and gives its number of islands.
    fn check(&self, reader: &Reader) -> Result<usize> {
        let refuse = |reason: String| Err(reader.refuse(reason));
        let theirs: String = reader.field("optimizer")?;
        let (ours, rules) = self.rule_names();
        if theirs != ours {
            return refuse(format!(
                "holds the state of {theirs}, but this trainer uses {ours}: build it with the same optimizer"
            ));
        }
        let their_rules: Value = if rules.is_empty() { Value::Null } else { reader.field("rules")? };
        let differs = |(name, rule): &(&str, &str)| their_rules[name].as_str().is_some_and(|theirs| theirs != *rule);
        if let Some((name, rule)) = rules.into_iter().find(differs) {
            let theirs = &their_rules[name];
            return refuse(format!(
                "has the rule {theirs} for `{name}`, but this trainer uses {rule}: give `optimizer_for` the same names"
            ));
        }
        let islands: usize = reader.field("islands")?;
        if (islands > 0) != (self.strategy.islands() > 0) || islands > MAX_DEVICES {
            let how = if islands > 0 { "with" } else { "without" };
            return refuse(format!("was saved {how} DiLoCo: build the trainer the same way"));
        }
        let expected = self.expected(islands);
        let migrations = self.migrations(reader, islands);
        for (name, wanted) in &expected {
            match reader.describe(migrations.get(name).unwrap_or(name)) {
                Some(found) if found == *wanted || (migrations.contains_key(name) && found.1 == wanted.1) => {}
                Some(found) => {
                    return refuse(format!("does not fit the model: `{name}` is {found:?} there, and {wanted:?} here"));
                }
                None => return refuse(format!("does not fit the model: it has no `{name}`")),
            }
        }
        match reader.names().into_iter().find(|name| !expected.contains_key(name) && !name.starts_with(EXTRA)) {
            Some(name) => refuse(format!("does not fit the model: it has a `{name}`, which this trainer lacks")),
            None => Ok(islands),
        }
    }

    /// Checks the whole file, reads all but the tensors of sharded weights, and fits it to this trainer's shards.
    pub fn read(&self, path: &Path) -> Result<Saved> {
        let reader = Reader::open(path)?;
        let islands = self.check(&reader)?;
        let read = |name: String| reader.tensor(&name).map(|tensor| (name, tensor));
        let progress = Progress::read(&reader)?;
        let applied = reader.list("applied", |count| count.as_u64().map(|count| count as usize))?;
        let placeholders = self.named().filter(|(_, tensor)| placeholder::weight_of(tensor).is_some());
        let sharded: BTreeSet<String> =
            placeholders.map(|(name, _)| name.clone()).chain(self.stored(true).map(|(name, ..)| name)).collect();
        let mut saved = Saved {
            file: None,
            counts: self.counts(&reader, &applied, &progress)?,
            progress,
            applied,
            inner_steps: if islands > 0 { reader.field("inner_step")? } else { 0 },
            has_worked: if islands > 0 { reader.list("has_worked", Value::as_bool)? } else { Vec::new() },
            tensors: reader
                .names()
                .into_iter()
                .filter(|name| !sharded.contains(name))
                .map(read)
                .collect::<Result<_>>()?,
        };
        if saved.applied.len() != islands.max(1) || saved.has_worked.len() != islands {
            return Err(reader.refuse("is damaged: its lists do not have one entry for each island"));
        }
        let expected = self.expected(islands);
        for (name, source) in self.migrations(&reader, islands).into_iter().filter(|(name, _)| !sharded.contains(name))
        {
            let tensor = saved.tensors[&source].to_dtype(expected[&name].0)?;
            saved.tensors.insert(name, tensor);
        }
        self.strategy.fit(self.setup, &mut saved)?;
        Ok(Saved { file: Some(reader), ..saved })
    }

    /// Whether only another live trainer trains this parameter.
    fn is_anothers(&self, parameter: usize) -> bool {
        !self.setup.claim.contains(&parameter) && self.setup.replication.is_claimed(parameter)
    }

    /// Restores the sharded weights, and their state.
    pub fn restore_sharded(&self, saved: &Saved) -> Result<()> {
        let parameters = &self.setup.replication.parameters;
        let Some(file) = saved.file.as_ref().filter(|_| !parameters.sharded.is_empty()) else { return Ok(()) };
        parameters.changed(parameters.sharded.iter().filter(|(_, weight)| weight.trains).map(|(index, _)| *index));
        let migrations = self.migrations(file, 0);
        for (name, piece, values) in self.stored(true) {
            streamed::restore_state(piece, values, file, migrations.get(&name).unwrap_or(&name))?;
        }
        let ids = parameters.ids();
        for (name, tensor) in self.named() {
            let parameter = ids.get(&tensor.id()).filter(|&&parameter| !self.is_anothers(parameter));
            if let Some(weight) = parameter.and_then(|parameter| parameters.sharded.get(parameter)) {
                streamed::restore_weight(self.setup, weight, file, name)?;
            }
        }
        Ok(())
    }

    /// Gives the parameters that this has changed, if nothing else has changed any. Another trainer's round of local
    /// steps goes on if its own are not among them.
    pub fn restore_model(&self, saved: &Saved, route: Route) -> Result<Option<Vec<usize>>> {
        let replication = &self.setup.replication;
        let is_unchanged = replication.fingerprint.matches(&replication.parameters)?;
        let ids = replication.parameters.ids();
        let bytes = |tensor: &Tensor| safetensors::View::data(tensor).into_owned();
        let is_left = |tensor: &Tensor| {
            placeholder::weight_of(tensor).is_some() || ids.get(&tensor.id()).is_some_and(|&one| self.is_anothers(one))
        };
        let restored = || self.named().filter(|(_, tensor)| !is_left(tensor));
        let mut changed = Vec::new();
        for (name, tensor) in restored() {
            let Some(&parameter) = ids.get(&tensor.id()) else { continue };
            let is_trained = self.setup.trained_index[parameter].is_some();
            if is_trained || bytes(&transfer(tensor, &Device::Cpu, route)?) != bytes(&saved.tensors[name]) {
                changed.push(parameter);
            }
        }
        restored().try_for_each(|(name, tensor)| copy_into(tensor, &saved.tensors[name], route))?;
        Ok(is_unchanged.then_some(changed))
    }

    pub fn restore_shards(&self, saved: &Saved, route: Route) -> Result<()> {
        for (name, piece, values) in self.stored(false) {
            copy_into(values, &self.place_of(piece, values, &saved.tensors[&name])?, route)?;
        }
        for (rank, shard) in self.strategy.shards().iter().enumerate() {
            let stream = Stream::main(&shard.device)?;
            let island = rank.min(saved.applied.len() - 1);
            let last = Decision { applied: saved.applied[island], ..saved.progress.last };
            let missed = saved.counts[island].iter().map(|count| last.applied - count);
            *shard.missed.lock() = MissedSteps::restored(missed.enumerate().collect());
            // The model's weights may have been newer than the stored ones of the optimizer.
            for piece in shard.pieces.iter().filter(|piece| piece.is_master_copy && self.strategy.islands() == 0) {
                fill_master(&piece.weights, &piece.within(self.setup.variable(piece.trained))?)?;
            }
            copy_into(&shard.decisions[self.parity], &Tensor::new(&last.values(), &Device::Cpu)?, route)?;
            *shard.last_decision.lock() = Some(stream.read_later(&shard.decisions[self.parity])?);
        }
        self.strategy.resume(self.setup, saved)
    }
}
