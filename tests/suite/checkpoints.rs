//! Saving, resuming, and refusing.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use crate::fully_sharded::{self, PLAN, Source};
use crate::support::*;

type Configure = fn(TrainerBuilder<Mlp>) -> TrainerBuilder<Mlp>;
const ADAMW: Configure = |builder| builder.adamw(adam());
const DILOCO: Configure = |builder| builder.adamw(adam()).diloco(DiLoCo { inner_steps: 4, ..Default::default() });

fn start(devices: Vec<Device>, configure: Configure) -> (Trainer<Mlp>, VarMap) {
    let (dp, vars) = mlp_on(devices);
    (configure(dp.trainer()).build().unwrap(), vars)
}

fn train_to(trainer: &mut Trainer<Mlp>, steps: usize) -> Result<()> {
    (trainer.steps()..steps).try_for_each(|step| Ok(trainer.step(batch(step, 9), mlp_loss).map(drop)?))
}

#[test]
fn a_resumed_run_equals_an_unbroken_one_bit_for_bit() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run.safetensors");
    let others: [Configure; 3] = [
        |b| b.sgd(0.05).momentum(0.9).clip_norm(0.5),
        |b| b.adamw(adam()).compute_dtype(DType::BF16),
        |b| DILOCO(b).compute_dtype(DType::BF16),
    ];
    for configure in [ADAMW, DILOCO].into_iter().chain(others) {
        // Under DiLoCo, the first is mid-round and the second is just after an outer step.
        for pause in [10, 8] {
            let (mut unbroken, expected) = start(team(4), configure);
            let (mut resumed, found) = start(team(4), configure);
            train_to(&mut unbroken, pause)?;
            unbroken.set_learning_rate(0.01);
            unbroken.save(&path)?;
            train_to(&mut unbroken, 20)?;
            train_to(&mut resumed, 1)?;
            resumed.load(&path)?;
            assert_eq!((resumed.steps(), resumed.learning_rate()), (pause, 0.01));
            train_to(&mut resumed, 20)?;
            assert_eq!(snapshot(&found), snapshot(&expected));
        }
    }
    Ok(())
}

#[test]
fn it_resumes_on_any_devices() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let (mut first, expected) = start(team(4), ADAMW);
    train_to(&mut first, 5)?;
    first.save_with(&file, &HashMap::from([("place".into(), tensor(&[7u32]))]))?;
    let at_save = snapshot(&expected);
    train_to(&mut first, 10)?;
    for devices in [team(1), team(2), team(3), team(8), devices::cpu(2)] {
        let (mut resumed, mut found) = start(devices, ADAMW);
        found.load(&file)?;
        assert_eq!(snapshot(&found), at_save);
        assert_eq!(values(&resumed.load_with(&file)?["place"]), [7.0]);
        train_to(&mut resumed, 10)?;
        close_named(&snapshot(&found), &snapshot(&expected), 1e-5);
    }
    Ok(())
}

#[test]
fn diloco_keeps_its_rounds_progress_on_other_devices() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let (mut first, expected) = start(team(4), DILOCO);
    // With no inner progress after the save, the outer step applies just what the file held.
    train_to(&mut first, 6)?;
    first.set_learning_rate(0.0);
    first.save(&file)?;
    train_to(&mut first, 8)?;
    for n in [1, 3, 8] {
        let (mut resumed, found) = start(team(n), DILOCO);
        resumed.load(&file)?;
        train_to(&mut resumed, 8)?;
        close_named(&snapshot(&found), &snapshot(&expected), 1e-5);
    }
    Ok(())
}

#[test]
fn buffers_and_untrained_variables_are_saved() -> Result<()> {
    let build = || {
        let (vb, vars) = builder(DType::F32);
        let dp = DataParallel::from_builder(vb, team(2), 0, |vb| {
            Ok((candle_nn::batch_norm(4, 1e-5, vb.pp("norm"))?, vb.get(2, "spare")?))
        })?;
        Ok::<_, Error>((dp.trainer().sgd(0.1).build()?, vars))
    };
    let file = tempfile::NamedTempFile::new()?;
    let (mut first, expected) = build()?;
    let (mut second, found) = build()?;
    first.step(batch(0, 6), |m, x| m.0.forward_t(&x, true)?.sqr()?.mean_all())?;
    first.save(&file)?;
    second.load(&file)?;
    assert_eq!((snapshot(&found), second.unused()?), (snapshot(&expected), vec!["spare".to_string()]));
    Ok(())
}

/// Written by `start(team(4), ADAMW)` after 5 steps. It must open in every later release.
#[test]
fn a_file_of_version_1_opens() -> Result<()> {
    let (mut unbroken, expected) = start(team(1), ADAMW);
    let (mut resumed, found) = start(team(2), ADAMW);
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, include_bytes!("../data/checkpoint-v1.safetensors"))?;
    resumed.load(&file)?;
    assert_eq!(resumed.steps(), 5);
    [&mut unbroken, &mut resumed].into_iter().try_for_each(|trainer| train_to(trainer, 8))?;
    close_named(&snapshot(&found), &snapshot(&expected), 1e-5);
    Ok(())
}

fn replaced(bytes: &[u8], old: &str, new: &str) -> Vec<u8> {
    let at = bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
    [&bytes[..at], new.as_bytes(), &bytes[at + old.len()..]].concat()
}

#[test]
fn a_bad_file_is_refused_by_name_and_changes_nothing() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run.safetensors");
    let (mut trainer, vars) = start(team(2), ADAMW);
    let (mut twin, twin_vars) = start(team(2), ADAMW);
    trainer.save(&path)?;
    let good = std::fs::read(&path)?;
    [&mut trainer, &mut twin].into_iter().try_for_each(|trainer| train_to(trainer, 2))?;
    let mut refused = |write: &dyn Fn(&Path) -> Result<()>, word: &str| {
        write(&path).map(|()| fails(trainer.load(&path), &["run.safetensors", word]))
    };
    let bytes = |bytes: Vec<u8>| move |path: &Path| Ok(std::fs::write(path, &bytes)?);

    for len in [0, 5, 8, 100, good.len() - 1] {
        refused(&bytes(good[..len].to_vec()), "truncated")?;
    }
    for at in 0..good.len() {
        refused(&bytes([&good[..at], &[good[at] ^ 1], &good[at + 1..]].concat()), "")?;
    }
    refused(&bytes([&good[..], b"more"].concat()), "altered")?;
    refused(&bytes(replaced(&good, r#""steps":"0""#, r#""steps":"9""#)), "checksum")?;
    refused(&bytes(replaced(&good, r#""version":"1""#, r#""version":"2""#)), "newer")?;
    refused(&bytes([&u64::MAX.to_le_bytes(), &good[8..]].concat()), "claims a header")?;
    refused(&|path| Ok(vars.save(path)?), "VarMap::load")?;
    refused(&|path| Ok(start(team(1), |b| b.sgd(0.1)).0.save(path)?), "sgd")?;
    refused(&|path| Ok(start(team(1), DILOCO).0.save(path)?), "DiLoCo")?;
    for (widths, word) in
        [(&[4, 7, 3][..], "[7]"), (&[4, 6], "no `layers.1.bias`"), (&[4, 6, 3, 3], "which this trainer lacks")]
    {
        refused(
            &|path| {
                Ok(DataParallel::new(Mlp::new(widths, builder(DType::F32).0)?, team(1), 0)?
                    .trainer()
                    .adamw(adam())
                    .build()?
                    .save(path)?)
            },
            word,
        )?;
    }
    refused(&|path| Ok(std::fs::remove_file(path)?), "could not be read")?;

    [&mut trainer, &mut twin].into_iter().try_for_each(|trainer| train_to(trainer, 4))?;
    assert_eq!(snapshot(&vars), snapshot(&twin_vars));
    Ok(())
}

fn start_sharded(devices: Vec<Device>) -> Result<Trainer<Built<fully_sharded::Net>>> {
    let source = Source::of(PLAN, DType::F32)?;
    let weights = nn::Pretrained::open(&source.file, DType::F32, &devices[0])?;
    Ok(source.wrap(&weights, devices, true)?.trainer().adamw(adam()).build()?)
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_leaves_the_previous_file_whole() -> Result<()> {
    fill_the_disk(start(team(2), ADAMW).0, |trainer, steps| train_to(trainer, steps + 1))
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_leaves_a_sharded_runs_file_whole() -> Result<()> {
    fill_the_disk(start_sharded(team(2))?, |trainer, steps| fully_sharded::train(trainer, steps + 1))
}

/// `step` is a closure of the calling test, and takes the step after so many.
#[cfg(target_os = "linux")]
fn fill_the_disk<M: Replicate>(
    mut trainer: Trainer<M>,
    step: impl Fn(&mut Trainer<M>, usize) -> Result<()>,
) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run");
    if let Some(path) = case() {
        step(&mut trainer, 0)?;
        let padding = HashMap::from([("padding".into(), Tensor::zeros(4 << 20, DType::F32, &Device::Cpu)?)]);
        fails(trainer.save_with(path, &padding), &["could not be written", "unchanged"]);
        return Ok(());
    }
    trainer.save(&path)?;
    let before = std::fs::read(&path)?;
    let child = this_test(&step, path.to_str().unwrap());
    // A limit on file size makes a write fail part of the way, as a full disk does.
    let mut limited = std::process::Command::new("sh");
    limited
        .args(["-c", r#"trap "" XFSZ; ulimit -f 8192; exec "$@""#, "sh"])
        .arg(child.get_program())
        .args(child.get_args());
    let output = limited.env("TEST_CASE", &path).output()?;
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    assert_eq!((std::fs::read(&path)?, std::fs::read_dir(&folder)?.count()), (before, 1));
    Ok(())
}

#[test]
fn a_kill_at_any_moment_leaves_a_whole_file() -> Result<()> {
    kill_while_saving(start(devices::cpu(2), ADAMW).0, |trainer, steps| train_to(trainer, steps + 1))
}

#[test]
fn a_kill_at_any_moment_leaves_a_sharded_runs_file_whole() -> Result<()> {
    kill_while_saving(start_sharded(devices::cpu(2))?, |trainer, steps| fully_sharded::train(trainer, steps + 1))
}

/// `step` is a closure of the calling test, and takes the step after so many.
fn kill_while_saving<M: Replicate>(
    mut trainer: Trainer<M>,
    step: impl Fn(&mut Trainer<M>, usize) -> Result<()>,
) -> Result<()> {
    let padding = HashMap::from([("padding".into(), Tensor::zeros(1 << 18, DType::F32, &Device::Cpu)?)]);
    if let Some(path) = case() {
        for steps in 0..100_000 {
            step(&mut trainer, steps)?;
            trainer.save_with(&path, &padding)?;
            println!("saved");
        }
    }
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run");
    for delay in 0..12 {
        let mut child = this_test(&step, path.to_str().unwrap()).stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("saved")));
        std::thread::sleep(std::time::Duration::from_micros(700 * delay));
        child.kill().and_then(|()| child.wait())?;
        trainer.load(&path)?;
        assert!(trainer.steps() > 0 && std::fs::read_dir(&folder)?.count() <= 2);
    }
    Ok(())
}

#[test]
fn savers_that_share_a_path_never_tear_it() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run");
    let (mut loader, _) = start(devices::cpu(1), ADAMW);
    loader.save(&path)?;
    std::thread::scope(|scope| {
        let save = || {
            let (saver, _) = start(devices::cpu(1), ADAMW);
            (0..150).try_for_each(|_| saver.save(&path))
        };
        let savers = [scope.spawn(save), scope.spawn(save), scope.spawn(save)];
        while !savers.iter().all(|saver| saver.is_finished()) {
            loader.load(&path)?;
        }
        savers.into_iter().try_for_each(|saver| saver.join().unwrap())
    })?;
    assert_eq!(std::fs::read_dir(&folder)?.count(), 1);
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_save_keeps_permissions_and_links() -> Result<()> {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = tempfile::tempdir()?;
    let [link, target, other] = ["latest", "run", "other"].map(|name| folder.path().join(name));
    let (mut trainer, _) = start(team(1), ADAMW);
    std::fs::write(&other, "unrelated")?;
    symlink(&other, folder.path().join("run.partial"))?;
    symlink("run", &link)?;
    trainer.save(&link)?;
    std::fs::set_permissions(&target, PermissionsExt::from_mode(0o600))?;
    trainer.save(&link)?;
    trainer.load(&target)?;
    assert!(link.is_symlink() && std::fs::read(&other)? == b"unrelated");
    assert_eq!(std::fs::metadata(&target)?.permissions().mode() & 0o777, 0o600);
    fails(trainer.save(folder.path()), &["not a regular file"]);
    Ok(())
}

#[test]
fn whatever_saves_also_loads() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let (mut trainer, _) = start(team(1), ADAMW);
    let one = Tensor::new(1u8, &Device::Cpu)?;
    trainer.save_with(&file, &(0..60_000).map(|index| (format!("an extra, number {index}"), one.clone())).collect())?;
    fails(trainer.save_with(&file, &HashMap::from([("long".repeat(25_000_001), one)])), &["100 MB", "unchanged"]);
    assert_eq!(trainer.load_with(&file)?.len(), 60_000);
    Ok(())
}
