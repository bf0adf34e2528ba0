// Prices a launch from a sample of its blocks: how they fill the multiprocessors, and what they ask of memory.
#include "launch.h"
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <optional>
#include <queue>
#include <set>

namespace {

// Past this many blocks, a schedule is that of fewer, stretched.
const u64 MOST_SCHEDULED = 1 << 17;
// The search for a launch's longest block ends when this many words have been recorded.
const u64 MOST_SEARCHED = 1 << 27;

struct Grid {
    const u32* sides;
    u64 blocks = (u64)sides[0] * sides[1] * sides[2];

    u64 stride(int axis) const { return axis == 0 ? 1 : axis == 1 ? sides[0] : (u64)sides[0] * sides[1]; }
    u64 coordinate(u64 block, int axis) const { return block / stride(axis) % sides[axis]; }
};

// Of the buffers among a launch's arguments.
struct Buffers {
    std::set<u64> in_tables;
    bool has_host_data = false;
};

struct Samples {
    std::map<u64, BlockCost> costs;  // by block
    std::set<u64> spread;            // those that stand for the whole grid, evenly
    std::optional<u64> outlier;      // one that stands only for itself
    std::map<char*, std::string> overwritten;
};

// The block that does the most, of ever more finely spaced ones.
u64 longest_block(const Grid& grid, auto words_of) {
    u64 longest = 0, most = words_of(0), searched = 0;
    for (u64 step = std::bit_ceil(grid.blocks); step > 1; step /= 2)
        for (u64 block = step / 2; block < grid.blocks && searched < MOST_SEARCHED; block += step) {
            u64 words = words_of(block);
            searched += words;
            if (words > most) longest = block, most = words;
        }
    return longest;
}

// Blocks spread along each axis, the first and the last, and the first one's neighbours. Where the work may depend on
// the host's data, also the longest.
Samples sample(Kernel& kernel, Run& run, const Grid& grid, CacheShare share, bool has_host_data) {
    static const u64 wanted = setting("GPUSIM_SAMPLES", 8);
    Samples samples;
    for (u64 i = 0; i < std::min(wanted, grid.blocks); i++) {
        u64 block = 0;
        for (int axis = 0; axis < 3; axis++) {
            // The middle of a stretch may lie between two blocks, which then take turns.
            u64 stretch = i * (2 * axis + 1) % wanted;
            block += ((2 * stretch + 1) * grid.sides[axis] - stretch % 2) / (2 * wanted) * grid.stride(axis);
        }
        samples.spread.insert(grid.blocks <= wanted ? i : block);
    }
    std::set<u64> blocks = samples.spread;
    blocks.insert({0, grid.blocks - 1});
    for (int axis = 0; axis < 3; axis++)
        if (grid.sides[axis] > 1) blocks.insert(grid.stride(axis));
    std::map<char*, std::string> before;
    run.before = &before;
    auto words_of = [&](u64 block) {
        run.first_block = block;
        run.recorded = 0;
        run.touches.clear();
        execute(kernel, run);
        for (Touch& touch : run.touches)
            if (touch.hi[1]) samples.overwritten.try_emplace(touch.host, before[touch.host]);
        return run.recorded;
    };
    u64 longest = has_host_data ? longest_block(grid, words_of) : 0;
    if (blocks.insert(longest).second) samples.outlier = longest;
    for (u64 block : blocks) {
        Traces traces(run.block[0] * run.block[1] * run.block[2]);
        run.traces = &traces;
        words_of(block);
        samples.costs[block] = block_cost(*kernel.program, traces, share);
    }
    run.before = nullptr;
    run.traces = nullptr;
    return samples;
}

// A block's cycles, between those of the samples along the axis on which they change most smoothly.
struct Profile {
    struct Point {
        double busy, alone;
    };
    int axis = 0;
    std::map<u64, Point> points;

    Profile(const Grid& grid, const Samples& samples) {
        double least = INFINITY;
        for (int along = 0; along < 3; along++) {
            std::multimap<u64, const BlockCost*> sorted;
            for (auto& [block, cost] : samples.costs)
                if (block != samples.outlier) sorted.emplace(grid.coordinate(block, along), &cost);
            double change = 0;
            for (auto next = std::next(sorted.begin()); next != sorted.end(); next++)
                change += std::abs(next->second->alone - std::prev(next)->second->alone);
            if (along > 0 && (grid.sides[along] == 1 || change >= least)) continue;
            least = grid.sides[along] > 1 ? change : INFINITY;
            axis = along;
            points.clear();
            for (auto [place, cost] : sorted) {
                points[place].busy += cost->busy / sorted.count(place);
                points[place].alone += cost->alone / sorted.count(place);
            }
        }
    }

    Point at(u64 place) const {
        auto above = points.lower_bound(place);
        if (above->first == place) return above->second;
        auto below = std::prev(above);
        double share = double(place - below->first) / (above->first - below->first);
        return {std::lerp(below->second.busy, above->second.busy, share),
                std::lerp(below->second.alone, above->second.alone, share)};
    }
};

// Blocks start in order, each where there is room first. Those on one multiprocessor fill each other's waits.
double scheduled_cycles(const Grid& grid, const Samples& samples, u32 resident) {
    Profile profile(grid, samples);
    using Room = std::pair<double, u32>;  // when it is free, and its number
    std::priority_queue<Room, std::vector<Room>, std::greater<>> rooms;
    for (u32 room = 0; room < resident * MULTIPROCESSORS; room++) rooms.push({0, room});
    std::array<double, MULTIPROCESSORS> busy_until = {};
    u64 count = std::min(grid.blocks, MOST_SCHEDULED);
    double last = 0;
    for (u64 i = 0; i < count; i++) {
        u64 block = grid.sides[profile.axis] == grid.blocks ? i * grid.blocks / count : i;
        auto [busy, alone] = profile.at(grid.coordinate(block, profile.axis));
        if (block == samples.outlier) busy = samples.costs.at(block).busy, alone = samples.costs.at(block).alone;
        auto [start, room] = rooms.top();
        rooms.pop();
        double& units = busy_until[room % MULTIPROCESSORS];
        units = std::max(units, start) + busy;
        double end = std::max(units, start + alone);
        rooms.push({end, room});
        last = std::max(last, end);
    }
    last *= (double)grid.blocks / count;
    for (auto& [_, cost] : samples.costs) last = std::max(last, cost.alone);
    return last;
}

// The share of a buffer's traffic that is left when blocks that run together, and use the same sectors, meet in L2.
double unshared(u64 buffer, const Grid& grid, const Samples& samples, double in_flight) {
    auto sectors_of = [&](u64 block) {
        auto& buffers = samples.costs.at(block).buffers;
        return buffers.count(buffer) ? &buffers.at(buffer).sectors : nullptr;
    };
    double left = 1;
    for (int axis = 0; axis < 3; axis++) {
        if (grid.sides[axis] == 1) continue;
        auto *first = sectors_of(0), *neighbour = sectors_of(grid.stride(axis));
        if (!first || !neighbour) continue;
        double common = std::ranges::count_if(*neighbour, [&](u64 sector) { return first->count(sector); });
        double together = std::clamp<double>(in_flight / grid.stride(axis), 1, grid.sides[axis]);
        left *= std::lerp(1, 1 / together, common / neighbour->size());
    }
    return left;
}

// Sets the bytes that cross to memory and to peers. What the samples use beyond one pass over a buffer is taken to
// be in those that the launch has in a table and no sample touched, as far as they reach.
void count_bytes(Cost& cost, int gpu, const Grid& grid, const Samples& samples, double in_flight,
                 const std::set<u64>& in_tables) {
    std::map<u64, Traffic> all;
    std::map<u64, std::pair<u64, u64>> ends;
    for (auto& [block, sampled] : samples.costs)
        for (auto& [base, own] : sampled.buffers) {
            auto [lowest, highest] = std::ranges::minmax(own.sectors);
            auto& [lo, hi] = ends.try_emplace(base, lowest, highest).first->second;
            lo = std::min(lo, lowest), hi = std::max(hi, highest);
            if (!samples.spread.count(block)) continue;
            Traffic& traffic = all[base];
            traffic.first += own.first * grid.blocks / samples.spread.size();
            traffic.again += own.again * grid.blocks / samples.spread.size();
            traffic.is_read |= own.is_read, traffic.is_written |= own.is_written;
        }
    double unseen_by_place[2] = {};  // on GPUs, and pinned
    for (u64 base : in_tables) unseen_by_place[find(base)->gpu == HOST] += all.count(base) ? 0 : 2.0 * find(base)->size;
    for (auto& [base, traffic] : all) {
        Allocation& buffer = *find(base);
        double& unseen = unseen_by_place[buffer.gpu == HOST];
        int ways = traffic.is_read + traffic.is_written;
        double pass = std::min<double>(traffic.first, buffer.size * ways);
        double elsewhere = std::min(traffic.first - pass, unseen);
        unseen -= elsewhere;
        double bytes = pass;
        if (buffer.size > L2_BYTES) {
            double span = (ends[base].second - ends[base].first + 1.0) * SECTOR_BYTES * ways;
            double demand = traffic.first - elsewhere;
            bytes = std::max(std::min(pass, span), demand * unshared(base, grid, samples, in_flight));
        }
        bytes += traffic.again;
        cost.local_bytes += elsewhere;
        cost.pinned_bytes += buffer.gpu == HOST ? bytes + elsewhere : 0;
        (buffer.gpu == gpu || buffer.gpu == HOST ? cost.local_bytes
         : traffic.is_written                    ? cost.written[buffer.gpu]
                                                 : cost.read[buffer.gpu]) += bytes;
    }
}

bool always_runs(const Grid& grid, const Cost& cost) { return grid.blocks == 1 && cost.local_bytes <= 4096; }

Cost price(int gpu, Kernel& kernel, Run& run, const Grid& grid, const Buffers& given) {
    u32 resident =
        std::max(1u, resident_blocks(kernel, run.block[0] * run.block[1] * run.block[2], run.dynamic_shared));
    double in_flight = std::min<double>(grid.blocks, resident * MULTIPROCESSORS);
    double l1 = L1_BYTES / std::ceil(in_flight / MULTIPROCESSORS) - kernel.static_shared - run.dynamic_shared;
    Samples samples = sample(kernel, run, grid, {l1, L2_BYTES / in_flight}, given.has_host_data);
    Cost cost;
    count_bytes(cost, gpu, grid, samples, in_flight, given.in_tables);
    auto in_all = [&](auto of_block) {
        double sum = 0;
        for (u64 block : samples.spread) sum += of_block(samples.costs[block]);
        return sum * grid.blocks / samples.spread.size();
    };
    double l2_bytes = in_all([](BlockCost& block) { return block.l2_bytes; });
    double scheduled = scheduled_cycles(grid, samples, resident) / CLOCK_RATE;
    cost.seconds = std::max({scheduled, cost.local_bytes / MEMORY_BANDWIDTH, l2_bytes / L2_BANDWIDTH,
                             cost.pinned_bytes / PINNED_BANDWIDTH});
    if (setting("GPUSIM_EXPLAIN", 0)) {
        fprintf(stderr, "gpusim: %s: %lu blocks, %u resident, %u registers; us:", run.name, grid.blocks, resident,
                kernel.registers);
        for (auto& [unit, _] : samples.costs[0].units) {
            double cycles = in_all([&](BlockCost& block) { return block.units[unit]; });
            fprintf(stderr, " %s %.1f,", unit.c_str(), cycles / MULTIPROCESSORS / CLOCK_RATE / US);
        }
        fprintf(stderr, " scheduled %.1f, L2 %.1f, memory %.1f\n", scheduled / US, l2_bytes / L2_BANDWIDTH / US,
                cost.local_bytes / MEMORY_BANDWIDTH / US);
    }
    // A launch that is not computed must not raise a flag, as a checksum of a few blocks would.
    if (!always_runs(grid, cost))
        for (auto& [start, bytes] : samples.overwritten) bytes.copy(start, bytes.size());
    return cost;
}

}  // namespace

// Each distinct launch is sampled once. A small launch of one block always runs.
void model_time(Op& op, Kernel& kernel, Run& run) {
    Gpu& gpu = machine().gpus[op.stream->gpu];
    std::string key((char*)run.grid, sizeof run.grid + sizeof run.block + sizeof run.dynamic_shared);
    Buffers given;
    for (int i = 0; int size = kernel.param_sizes[i]; i++)
        for (int at = 0; at < size; at += 8) {
            u64 word = size - at >= 8 ? ((u64*)run.params[i])[at / 8] : 0;
            Allocation* block = word >= DEVICE_BASE || is_pinned(word) ? find(word) : nullptr;
            if (!block) {
                key.append((char*)run.params[i] + at, std::min(8, size - at));
                continue;
            }
            key += block->gpu == gpu.index ? 'L' : char(block->gpu);
            if (block->gpu != HOST) block->real = false;
            given.has_host_data |= block->is_uploaded;
            if (size > 8) given.in_tables.insert(block->base);
        }
    Grid grid{run.grid};
    auto [entry, fresh] = kernel.costs.try_emplace(key);
    Cost& cost = entry->second;
    run.max_blocks = 1;
    if (fresh)
        cost = price(gpu.index, kernel, run, grid, given);
    else if (always_runs(grid, cost))
        execute(kernel, run);
    std::vector<Engine*> engines{&gpu.compute};
    double in = 0, out = 0;
    for (auto [peer, bytes] : cost.read) in += bytes, engines.push_back(&machine().gpus[peer].send);
    for (auto [peer, bytes] : cost.written) out += bytes, engines.push_back(&machine().gpus[peer].receive);
    if (in) engines.push_back(&gpu.receive);
    if (out) engines.push_back(&gpu.send);
    op.occupy(std::max(KERNEL_START + cost.seconds / gpu.speed, std::max(in, out) / machine().link_bandwidth), engines);
}
