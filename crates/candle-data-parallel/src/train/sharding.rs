//! The settings that a fully sharded model cannot train with.

use super::context::{Rule, Trained};
use super::settings::Settings;
use crate::error::{Result, invalid};
use crate::replicate::{Parameters, Replication};

pub(super) fn check_settings(settings: &Settings, parameters: &Parameters) -> Result<()> {
    if settings.strategy.is_some() {
        parameters.refuse_sharded(
            "`diloco`, in which each device trains alone,",
            "leave DiLoCo out, or use `from_builder`",
        )?;
    }
    if !settings.averages.is_empty() {
        parameters.refuse_sharded("`ema`", "leave it out, or average what `Pretrained::tensor` gives")?;
    }
    Ok(())
}

pub(super) fn check_rules(rules: &[Rule], trained: &[Trained], parameters: &Parameters) -> Result<()> {
    for Trained { name, rule, .. } in trained.iter().filter(|one| parameters.sharded.contains_key(&one.parameter)) {
        let rule = &rules[*rule].0;
        if rule.fused().is_none() {
            invalid!(
                "the optimizer of `{name}` is {}, which needs whole weights, as Muon and any `UpdateRule` of your own do, \
                 and that weight is fully sharded: give it AdamW, Lion or SGD, or use `from_builder`",
                rule.name()
            );
        }
    }
    Ok(())
}

/// `offload` moves the parts, which another trainer would go on updating where they were.
pub(super) fn check_can_offload(replication: &Replication) -> Result<()> {
    for (&parameter, weight) in replication.parameters.sharded.iter() {
        if !weight.is_placed(true) && replication.is_claimed(parameter) {
            invalid!(
                "`offload` would move `{}` to host memory, while another trainer updates it on the GPUs: drop that \
                 trainer first, or give both `offload`",
                weight.name
            );
        }
    }
    Ok(())
}
