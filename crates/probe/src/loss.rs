//! Counts how many of the latest numbered probes went missing.

#[derive(Clone, Debug, Default)]
pub(crate) struct Loss {
    /// The lowest bit stands for `latest`, and each higher one for the probe before.
    arrived: u128,
    /// How many of the bits are in use.
    span: u32,
    latest: u16,
}

impl Loss {
    pub fn handle_arrival(&mut self, sequence: u16) {
        let ahead = sequence.wrapping_sub(self.latest).cast_signed();
        let distance = u32::from(ahead.unsigned_abs());
        if self.span == 0 || distance >= u128::BITS {
            // The first probe, or the first of a sender that has started afresh.
            *self = Self { arrived: 1, span: 1, latest: sequence };
        } else if ahead > 0 {
            self.arrived = self.arrived << distance | 1;
            (self.span, self.latest) = (u128::BITS.min(self.span + distance), sequence);
        } else if distance < self.span {
            self.arrived |= 1 << distance;
        }
    }

    pub fn per_mille(&self) -> Option<u16> {
        ((self.span - self.arrived.count_ones()) * 1000).checked_div(self.span)?.try_into().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(sequences: impl IntoIterator<Item = u16>) -> Option<u16> {
        let mut loss = Loss::default();
        sequences.into_iter().for_each(|sequence| loss.handle_arrival(sequence));
        loss.per_mille()
    }

    #[test]
    fn missing_probes_count_and_late_or_repeated_ones_do_not() {
        assert_eq!(after([]), None);
        assert_eq!(after((0..1000).filter(|number| number % 4 != 1)), Some(250));
        assert_eq!(after([65_534, 0, 65_535, 1, 1, 65_530]), Some(0));
    }

    #[test]
    fn old_losses_and_a_restarted_sender_are_forgotten() {
        assert_eq!(after((0..200).filter(|number| !(10..50).contains(number))), Some(0));
        assert_eq!(after([900, 905, 0, 1]), Some(0));
    }
}
