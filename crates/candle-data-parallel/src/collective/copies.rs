//! Collectives by plain copies, whose checks the host waits for.

use runtime::Route;

use super::Collective;

pub(super) struct Copies(pub Route);

impl Collective for Copies {
    fn route(&self) -> Route {
        self.0
    }
}
