//! Cart-pole in a child process. It reads one action a line, and answers with one state a line.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use rand::Rng;
use serde::{Deserialize, Serialize};

pub const MOST_STEPS: usize = 200;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct State {
    /// Position and speed.
    pub cart: [f32; 2],
    /// Angle and angular speed.
    pub pole: [f32; 2],
    pub steps: usize,
}

impl State {
    pub fn has_fallen(&self) -> bool {
        self.cart[0].abs() > 2.4 || self.pole[0].abs() > 12f32.to_radians()
    }

    pub fn is_over(&self) -> bool {
        self.has_fallen() || self.steps >= MOST_STEPS
    }

    /// The equations and constants of Barto, Sutton and Anderson (1983), in Euler steps of 20 ms.
    fn pushed(self, force: f32) -> Self {
        let gravity = 9.8;
        let total_mass = 1.1;
        let pole_mass = 0.1;
        let half_length = 0.5;
        let dt = 0.02;
        let Self { cart: [x, speed], pole: [angle, spin], steps } = self;
        let (sin, cos) = angle.sin_cos();
        let push = (force + pole_mass * half_length * spin * spin * sin) / total_mass;
        let turn = (gravity * sin - cos * push) / (half_length * (4.0 / 3.0 - pole_mass * cos * cos / total_mass));
        let acceleration = push - pole_mass * half_length * turn * cos / total_mass;
        Self {
            cart: [x + dt * speed, speed + dt * acceleration],
            pole: [angle + dt * spin, spin + dt * turn],
            steps: steps + 1,
        }
    }
}

/// The child's side. It ends with its input, so it cannot outlive even a parent that is killed.
pub fn serve(seed: u64) -> Result<ExitCode> {
    let mut rng = common::seeded::rng(seed);
    let mut state = State::default();
    for line in std::io::stdin().lines() {
        let mut small = || [(); 2].map(|()| rng.random_range(-0.05..0.05));
        state = match line?.as_str() {
            "left" => state.pushed(-10.0),
            "right" => state.pushed(10.0),
            _ => State { cart: small(), pole: small(), steps: 0 },
        };
        if writeln!(std::io::stdout(), "{}", serde_json::to_string(&state)?).is_err() {
            break;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub struct Simulator {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Simulator {
    pub fn start(seed: u64) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut child =
            command.args(["--simulator", &seed.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("the simulator has no pipes")?;
        Ok(Self { child, input, output: BufReader::new(output) })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    fn ask(&mut self, line: &str) -> Result<State> {
        let mut answer = String::new();
        let heard = self.input.write_all(line.as_bytes()).and_then(|()| self.output.read_line(&mut answer));
        ensure!(heard.is_ok_and(|len| len > 0), "the simulator with process id {} has stopped", self.id());
        Ok(serde_json::from_str(&answer)?)
    }

    pub fn reset(&mut self) -> Result<State> {
        self.ask("reset\n")
    }

    pub fn step(&mut self, action: usize) -> Result<State> {
        self.ask(["left\n", "right\n"][action])
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
