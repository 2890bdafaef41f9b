// Inputs of the delta rule that keep its faults visible. Under fast decay a token is forgotten at once, and a broken
// carry or solve changes nothing; so heads get every rate of decay, and keys repeat or correlate.
#pragma once

#include "../common.hpp"

namespace radiance::ops::gdn_fills {

/// The choices `decay` and `keys`, which the fills below read.
void declare_decay(OpBuilder& op);
void declare_keys(OpBuilder& op);

Fill normal(double scale);

/// Unit vectors, unless the kernel normalises them itself.
void key(Draw& draw, std::span<double> row);
void value(Draw& draw, std::span<double> row);
void beta(Draw& draw, std::span<double> row);
void log_decay(Draw& draw, std::span<double> row);
/// Summed within each chunk.
void summed_log_decay(Draw& draw, std::span<double> row);

void log_rate(Draw& draw, std::span<double> row);
void decay_projection(Draw& draw, std::span<double> row);
void strength_projection(Draw& draw, std::span<double> row);

/// A row of A, from keys, strengths and decays like those above.
void mixing(Draw& draw, std::span<double> row);
/// A row of a unit lower triangular matrix.
void unit_lower(Draw& draw, std::span<double> row);

/// Keys and strengths, and a row of the inverse of I + A that goes with them. With any other the state would diverge.
void solved_key(Draw& draw, std::span<double> row);
void solved_beta(Draw& draw, std::span<double> row);
Fill solved_inverse(Axis key_size, Axis ratio);

}  // namespace radiance::ops::gdn_fills
