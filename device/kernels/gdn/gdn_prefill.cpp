// The whole delta rule over sequences. In chunks it takes two launches: Prepare does all that needs no state, for every
// chunk at once, and Scan then walks each sequence. No w, u, v_new or snapshot ever reaches global memory.
//
//   residuals = beta * (v - exp(g) * S k)    writes = Y residuals    out = scale * (exp(g) * S q + P writes)
#include "../kernels.hpp"
#include "gdn_prefill_scan.hpp"

namespace radiance::kernels {
namespace {

using namespace chunked;

// Token by token in f32, for operands of any format. A thread keeps one row of the state in shared memory.
struct Recurrent {
  static constexpr int threads = 32;
  static constexpr int staged_tokens = 8;

  using Four = Floats<4>;
  struct Shared {
    Four state[most_keys / 4][threads];
    Four queries[staged_tokens][most_keys / 4];
    Four keys[staged_tokens][most_keys / 4];
  };

  Batch batch;
  View q, k, v, g, beta, initial, out, final;
  int key_size, value_size;
  float scale;

  static RADIANCE_DEVICE float total(const Four& sums) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); }

  RADIANCE_DEVICE float step(Shared& shared, int place, float value, float decay, float strength) const {
    const int thread = thread_index();
    Four recalled{};
    for (int i = 0; 4 * i < key_size; ++i) {
      const Four state = shared.state[i][thread];
      const Four key = shared.keys[place][i];
      RADIANCE_UNROLL
      for (int m = 0; m < 4; ++m) recalled[m] += state[m] * decay * key[m];
    }
    const float write = strength * (value - total(recalled));
    Four output{};
    for (int i = 0; 4 * i < key_size; ++i) {
      Four state = shared.state[i][thread];
      const Four key = shared.keys[place][i];
      const Four query = shared.queries[place][i];
      RADIANCE_UNROLL
      for (int m = 0; m < 4; ++m) {
        state[m] = state[m] * decay + write * key[m];
        output[m] += state[m] * query[m];
      }
      shared.state[i][thread] = state;
    }
    return total(output);
  }

  RADIANCE_DEVICE void operator()(Shared& shared) const {
    const Chunk sequence = batch.find_sequence();
    const int head = sequence.head;
    const int row = threads * block_index().y + thread_index();
    const bool is_live = row < value_size;
    const int padded_keys = (key_size + 3) / 4 * 4;
    const auto state = [&](int key) -> float& { return shared.state[key / 4][thread_index()][key % 4]; };
    for (int key = 0; is_live && key < padded_keys; ++key)
      state(key) = initial && key < key_size ? initial(sequence.sequence, head, row, key) : 0;

    for (int done = 0; done < sequence.count; done += staged_tokens) {
      const int first = sequence.first + done;
      const int count = smaller(sequence.count - done, staged_tokens);
      sync_block();
      for (int place = 0; place < count; ++place) {
        for (int key = thread_index(); key < padded_keys; key += threads) {
          const bool is_key = key < key_size;
          shared.queries[place][key / 4][key % 4] = is_key ? q(first + place, sequence.key_head, key) * scale : 0;
          shared.keys[place][key / 4][key % 4] = is_key ? k(first + place, sequence.key_head, key) : 0;
        }
      }
      sync_block();
      for (int token = first; is_live && token < first + count; ++token)
        out.store(step(shared, token - first, v(token, head, row), fast_exp(g(token, head)), beta(token, head)), token,
                  head, row);
    }
    for (int key = 0; is_live && key < key_size; ++key) final.store(state(key), sequence.sequence, head, row, key);
  }
};

void launch_recurrent(const Launch& call) {
  require_state_to_fit(call["k"]);
  const Batch batch(call, "g", "k");
  const Index value_size = call["v"].shape[2];
  launch(call.stream, batch.sequence_grid(ceil_div(value_size, Recurrent::threads)),
         Recurrent{batch, View(call["q"]), View(call["k"]), View(call["v"]), View(call["g"]), View(call["beta"]),
                   View(call.find("initial_state")), View(call["out"]), View(call["final_state"]), extent(call, "k", 2),
                   static_cast<int>(value_size), static_cast<float>(call.real("scale"))});
}

bool suits_matrix_units(const Launch& call) {
  return call["k"].format != Format::f32 && call["k"].shape[2] <= chunked_keys;
}

Index scratch_bytes(const Launch& call) {
  return suits_matrix_units(call) ? Batch(call, "g", "k").chunk_grid().x * Index{sizeof(Prepared<Bf16>)} : 0;
}

void launch_prefill(const Launch& call) {
  if (!suits_matrix_units(call)) return launch_recurrent(call);
  require_f32(call, {"initial_state", "final_state"});
  const Batch batch(call, "g", "k");
  with_matrix_type(call, {"q", "k", "v", "out"}, [&]<class T>(T) {
    const Matrices<T> q(call["q"]);
    const Matrices<T> k(call["k"]);
    const Matrices<T> v(call["v"]);
    auto* const records = reinterpret_cast<Prepared<T>*>(call.scratch);
    const Batch key_heads(call, "k", "k");
    const Index ratio = call["v"].shape[1] / call["k"].shape[1];
    launch(call.stream, key_heads.chunk_grid(ceil_div(ratio, chunk_tiles)),
           Prepare<T>{key_heads, q, k, View(call["g"]), View(call["beta"]), records, static_cast<int>(ratio)});
    const auto scan = [&]<class Kernel>(std::type_identity<Kernel>) {
      launch(call.stream, batch.sequence_grid(ceil_div(v.columns, side * Kernel::value_tiles)),
             Kernel{batch, q, k, v, Matrices<T>(call["out"]), Matrices<float>(call.find("initial_state")),
                    Matrices<float>(call["final_state"]), records, static_cast<float>(call.real("scale"))});
    };
#ifdef RADIANCE_CUDA
    if (shared_bytes<Scan<T, true>>() <= most_shared_bytes()) return scan(std::type_identity<Scan<T, true>>());
#endif
    scan(std::type_identity<Scan<T, false>>());
  });
}

}  // namespace

void add_gdn_prefill(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "gdn_prefill",
                     .op = "gdn_prefill",
                     .launch = launch_prefill,
                     .scratch_bytes = scratch_bytes,
                     .recipe = "chunked",
                     .laws = law::all()});
  kernels.push_back({.name = "gdn_prefill_recurrent",
                     .op = "gdn_prefill",
                     .launch = launch_recurrent,
                     .recipe = "plain",
                     .laws = law::all()});
}

}  // namespace radiance::kernels
