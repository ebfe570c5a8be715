#include "engine/routing_profile.h"

#include <gtest/gtest.h>

#include <fstream>

#include "device/testing/random_tensor.h"

namespace tidepool::testing {
namespace {

namespace fs = std::filesystem;
using Heat = std::vector<float>;

struct UsedExperts final : Experts {
  ExpertUse read_use() const override { return {{3, 0, 7.5F}}; }
};

class Profile : public ::testing::Test {
 protected:
  ~Profile() override { fs::remove_all(folder_); }

  static Model model_with(const RandomTensor& router) {
    Model model;
    model.layers.resize(2);
    model.layers[1].mixture = {{{{router.view()}}}, {{{3, 1}}, {}, std::make_unique<UsedExperts>()}};
    return model;
  }

  Heat heat_read_for(const RandomTensor& router) const {
    Model model = model_with(router);
    RoutingProfile(model, folder_).read_into(model);
    return model.layers[1].mixture.value().experts.heat;
  }

  const fs::path folder_ = ::testing::TempDir() + "tidepool-profile-" + std::to_string(getpid());
  const RandomTensor router_{TensorType::f32, 3, 32, 1};
  const Model model_ = model_with(router_);
  const RoutingProfile profile_{model_, folder_};
};

TEST_F(Profile, ReachesTheNextProcessOfTheSameModel) {
  EXPECT_EQ(heat_read_for(router_), Heat());
  profile_.write(model_);
  EXPECT_EQ(heat_read_for(router_), (Heat{3, 0, 7.5F}));
  EXPECT_EQ(heat_read_for(RandomTensor(TensorType::f32, 3, 32, 2)), Heat());
}

TEST_F(Profile, ReadsVersionOneAndIgnoresDamage) {
  fs::create_directories(folder_);
  std::ofstream(profile_.path()) << R"({"version":1,"heat":[[],[1,2,3]]})";
  EXPECT_EQ(heat_read_for(router_), (Heat{1, 2, 3}));
  for (const char* text : {"", "[]", R"({"version":1,"heat":[[],[1,2,)", R"({"version":1,"heat":[[],[1,2]]})",
                           R"({"version":1,"heat":[[],[1,-2,3]]})", R"({"version":1,"heat":[[],[1,"2",3]]})",
                           R"({"version":2,"heat":[[],[1,2,3]]})"}) {
    std::ofstream(profile_.path()) << text;
    EXPECT_EQ(heat_read_for(router_), Heat()) << text;
  }
}

TEST_F(Profile, AFolderThatCannotBeMadeIsNoError) {
  std::ofstream(folder_) << "a file";
  profile_.write(model_);
  EXPECT_EQ(heat_read_for(router_), Heat());
}

}  // namespace
}  // namespace tidepool::testing
