# A template: packaging/recipes fills in what stands between at signs.
class Slipway < Formula
  desc "Docker and kind in a small virtual machine that has all they need"
  homepage "@HOME@"
  version "@VERSION@"
  license "MIT"

  on_macos do
    depends_on macos: :ventura

    on_arm do
      url "@RELEASE@/slipway-@VERSION@-macos-aarch64.tar.gz"
      sha256 "@macos-aarch64@"
    end
    on_intel do
      url "@RELEASE@/slipway-@VERSION@-macos-x86_64.tar.gz"
      sha256 "@macos-x86_64@"
    end
  end

  on_linux do
    on_arm do
      url "@RELEASE@/slipway-@VERSION@-linux-aarch64.tar.gz"
      sha256 "@linux-aarch64@"
    end
    on_intel do
      url "@RELEASE@/slipway-@VERSION@-linux-x86_64.tar.gz"
      sha256 "@linux-x86_64@"
    end
  end

  def install
    bin.install "slipway"
    doc.install "README.md", "docs"
    generate_completions_from_executable(bin/"slipway", "completions")
    man1.mkpath
    system bin/"slipway", "man", man1
  end

  def caveats
    "Slipway brings no clients. For those, run: brew install docker kubernetes-cli"
  end

  test do
    assert_equal "absent", JSON.parse(shell_output("#{bin}/slipway status --json"))["state"]
  end
end
