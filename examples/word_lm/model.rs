//! The language model with its two losses.

use candle_core::{DType, Module, Result, Tensor};
use candle_data_parallel::nn::ops::{log_softmax, softmax};
use candle_data_parallel::nn::{self, Linear, VarBuilder};
use common::lstm::{Config, LstmLm};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LossKind {
    /// A softmax over every word
    Full,
    /// A softmax over the frequent words, and a second one only where the target is rare
    Adaptive,
}

pub struct Model {
    pub lm: LstmLm,
    /// For the adaptive loss: the score of "some rare word", and the index of the first rare word.
    rare: Option<(Linear, usize)>,
}

impl Model {
    pub fn new(config: Config, loss: LossKind, vb: VarBuilder) -> Result<Self> {
        let is_adaptive = loss == LossKind::Adaptive && config.words > 1;
        let gate = is_adaptive.then(|| nn::linear(config.hidden, 1, vb.pp("rare"))).transpose()?;
        Ok(Self { lm: LstmLm::new(config, vb)?, rare: gate.map(|gate| (gate, config.words.div_ceil(5))) })
    }

    /// Scores from some of the decoder's rows.
    fn scores(&self, hidden: &Tensor, words: std::ops::Range<usize>) -> Result<Tensor> {
        let rows = |weights: &Tensor| weights.narrow(0, words.start, words.len());
        Linear::new(rows(self.lm.decoder.weight())?, self.lm.decoder.bias().map(rows).transpose()?)
            .forward(hidden)?
            .to_dtype(DType::F32)
    }

    fn head_scores(&self, hidden: &Tensor, (gate, first_rare): &(Linear, usize)) -> Result<Tensor> {
        Tensor::cat(&[self.scores(hidden, 0..*first_rare)?, gate.forward(hidden)?.to_dtype(DType::F32)?], 1)
    }

    fn rare_scores(&self, hidden: &Tensor, first_rare: usize) -> Result<Tensor> {
        self.scores(hidden, first_rare..self.lm.decoder.weight().dim(0)?)
    }

    /// The mean loss of `[steps, batch]` targets on the host, for `[steps * batch, hidden]` rows.
    pub fn loss(&self, hidden: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let device = hidden.device();
        let Some(rare @ (_, first_rare)) = &self.rare else { return self.lm.loss(hidden, targets) };
        let targets = targets.flatten_all()?.to_vec1::<u32>()?;
        let cut = *first_rare as u32;
        let picked = |scores: Tensor, picks: Vec<u32>| {
            log_softmax(&scores, 1)?.gather(&Tensor::new(picks, device)?.unsqueeze(1)?, 1)?.sum_all()
        };
        let mut total = picked(self.head_scores(hidden, rare)?, targets.iter().map(|&word| word.min(cut)).collect())?;
        // Row `i` of `hidden` must belong to target `i`, however the batch was split.
        let (rows, words): (Vec<u32>, Vec<u32>) =
            (0..).zip(&targets).filter_map(|(row, word)| Some((row, word.checked_sub(cut)?))).unzip();
        if !rows.is_empty() {
            total = (total
                + picked(
                    self.rare_scores(&hidden.index_select(&Tensor::new(rows, device)?, 0)?, *first_rare)?,
                    words,
                )?)?;
        }
        total / -(targets.len() as f64)
    }

    /// The distribution of the word after one row.
    pub fn probabilities(&self, hidden: &Tensor) -> Result<Vec<f32>> {
        let of = |scores: Tensor| softmax(&scores, 1)?.flatten_all()?.to_vec1::<f32>();
        let Some(rare) = &self.rare else { return of(self.lm.decoder.forward(hidden)?) };
        let mut all = of(self.head_scores(hidden, rare)?)?;
        let any_rare = all.remove(rare.1);
        all.extend(of(self.rare_scores(hidden, rare.1)?)?.iter().map(|probability| probability * any_rare));
        Ok(all)
    }
}
