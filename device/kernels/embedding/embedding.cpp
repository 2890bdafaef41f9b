#include "../rows.hpp"

namespace radiance::kernels {
namespace {

struct LookedUp {
  RowView weight;
  Integers<int> ids;

  template <class T>
  RADIANCE_DEVICE auto open(const RowPlace& place) const {
    return HeldRow<T>(weight[place.end > 0 ? ids(place.row) : 0], place);
  }
};

void launch_embedding(const Launch& call) {
  launch_rows(call, call["out"], {"weight", "out"}, LookedUp{RowView(&call["weight"]), Integers<int>(&call["ids"])},
              Stored{RowView(&call["out"])});
}

}  // namespace

void add_embedding(std::vector<Kernel>& kernels) {
  kernels.push_back(
      {.name = "embedding", .op = "embedding", .launch = launch_embedding, .recipe = "plain", .laws = unsplit_laws()});
}

}  // namespace radiance::kernels
