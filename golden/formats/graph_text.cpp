#include "radiance/golden/graph_text.hpp"

#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "radiance/core/error.hpp"
#include "radiance/golden/naming.hpp"

namespace radiance {
namespace {

using nlohmann::json;

constexpr std::size_t most_bytes = 16 << 20;

template <class T>
T known(const std::optional<T>& value, const std::string& word) {
  if (!value) throw InputError(fmt::format("this release does not know '{}'", word));
  return *value;
}

int node_number(const json& number) {
  if (!number.is_number_unsigned() || number.get<std::uint64_t>() >= Graph::max_nodes)
    throw InputError("a node is named by its place");
  return number.get<int>();
}

Node parse_node(const json& fields) {
  const auto text = [&](const char* key, const char* absent) {
    return fields.contains(key) ? fields[key].get<std::string>() : absent;
  };
  const auto list = [&](const char* key) -> const json::array_t& {
    static const json::array_t none;
    return fields.contains(key) ? fields[key].get_ref<const json::array_t&>() : none;
  };
  Node node{.kind = known(parse_kind(text("kind", "")), text("kind", "")),
            .format = known(parse_format(text("format", "f32")), text("format", "")),
            .name = text("name", "")};
  // It is text, since JSON has no infinity.
  const std::string number = text("number", "0");
  const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), node.number);
  if (error != std::errc() || *end != '\0') throw InputError(fmt::format("'{}' is no number", number));
  for (const json& argument : list("of")) node.arguments.push_back(node_number(argument));
  for (const json& integer : list("integers")) {
    if (!integer.is_number_integer()) throw InputError("its integers must be whole numbers");
    node.integers.push_back(integer.get<Index>());
  }
  return node;
}

}  // namespace

std::string to_text(const Graph& graph) {
  const std::vector<bool> needed = graph.needed();
  std::vector<std::size_t> places(graph.size());
  json nodes = json::array();
  for (int id = 0; id < graph.size(); ++id) {
    if (!needed[id]) continue;
    const Node& node = graph[id];
    places[id] = nodes.size();
    json& fields = nodes.emplace_back(json{{"kind", name(node.kind)}});
    for (const int argument : node.arguments) fields["of"].push_back(places[argument]);
    if (!node.integers.empty()) fields["integers"] = node.integers;
    if (node.format != Format::f32) fields["format"] = name(node.format);
    if (node.number != 0) fields["number"] = fmt::format("{}", node.number);
    if (!node.name.empty()) fields["name"] = node.name;
  }
  json outputs = json::object();
  for (const Expectation& expectation : graph.expectations()) outputs[expectation.output] = places[expectation.node];
  return json{{"nodes", nodes}, {"outputs", outputs}}.dump();
}

Graph parse_graph(std::string_view text) {
  if (text.size() > most_bytes) throw InputError(fmt::format("the graph is larger than {} MiB", most_bytes >> 20));
  Graph graph;
  graph.is_traced = true;
  try {
    const json whole = json::parse(text);
    for (const json& fields : whole.at("nodes").get_ref<const json::array_t&>())
      naming(fmt::format("node {} of the graph", graph.size()), [&] { return graph.add(parse_node(fields)); });
    for (const auto& [output, node] : whole.at("outputs").get_ref<const json::object_t&>())
      graph.expect({output, node_number(node)});
  } catch (const json::exception& error) {
    throw InputError(fmt::format("the graph is damaged: {}", error.what()));
  }
  return graph;
}

}  // namespace radiance
