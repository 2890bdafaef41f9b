#include "../quant/rows.hpp"

namespace radiance::ops {

Op embedding() {
  OpBuilder op("embedding", "Looks each token up in a table.", "out = weight[ids]");
  const TokenRows rows = declare_token_rows(op);
  op.choice({"ids_dtype", "The format of ids", {"i64", "i32"}});
  const Axis vocabulary = op.axis(
      {.name = "vocabulary", .item = "entry", .doc = "rows of the table", .max = 250000, .edges = {256, 32768, 65536}});
  const Operand ids = op.index("ids", "Each token's row of the table", {rows.tokens}, "ids_dtype", vocabulary);
  const Operand weight = op.input("weight", "The table", {vocabulary, rows.channels}, "dtype", fills::activation());
  op->propagates_nan = true;
  op->preset = [](const Model& model, Index length) {
    return pinned({{"tokens", length}, {"channels", model.at("hidden")}});
  };
  const auto value = [=](Equations& e) { return gather(e[weight], {0}, {reshape(e[ids], {-1, 1})}); };
  return with_output(op, {rows.tokens, rows.channels, value});
}

}  // namespace radiance::ops
