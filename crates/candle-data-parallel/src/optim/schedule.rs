//! Factors on the learning rate, for [`TrainerBuilder::schedule`](crate::TrainerBuilder::schedule).

/// Rises to 1 over the first `warmup` steps, and then follows `decay` of the share of the later steps that is done.
fn after_warmup(warmup: usize, total: usize, step: usize, decay: impl Fn(f64) -> f64) -> f64 {
    if step < warmup {
        return (step + 1) as f64 / warmup as f64;
    }
    decay(if step >= total { 1.0 } else { (step - warmup) as f64 / (total - warmup) as f64 })
}

/// Rises in a line to 1 over `warmup` steps, falls along half a cosine to `floor` at step `total`, and stays there.
///
/// ```
/// let factor = candle_data_parallel::optim::warmup_cosine(2, 6, 0.5);
/// assert_eq!([0, 1, 2, 4, 6, 9].map(factor), [0.5, 1.0, 1.0, 0.75, 0.5, 0.5]);
/// ```
pub fn warmup_cosine(warmup: usize, total: usize, floor: f64) -> impl Fn(usize) -> f64 + Copy + Send + Sync + 'static {
    move |step| {
        after_warmup(warmup, total, step, |done| {
            floor + (1.0 - floor) * 0.5 * (1.0 + (std::f64::consts::PI * done).cos())
        })
    }
}

/// As [`warmup_cosine`], but it falls in a line.
///
/// ```
/// let factor = candle_data_parallel::optim::warmup_linear(2, 6, 0.0);
/// assert_eq!([0, 1, 2, 3, 6, 9].map(factor), [0.5, 1.0, 1.0, 0.75, 0.0, 0.0]);
/// ```
pub fn warmup_linear(warmup: usize, total: usize, floor: f64) -> impl Fn(usize) -> f64 + Copy + Send + Sync + 'static {
    move |step| after_warmup(warmup, total, step, |done| floor + (1.0 - floor) * (1.0 - done))
}
